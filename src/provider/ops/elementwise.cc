#include <array>
#include <cmath>
#include <numbers>

#include "provider/ops/integers.h"
#include "provider/ops/op.h"

namespace mezzo::provider {
namespace {

using Do = kernels::Operation;

template <Do kOperation>
void unary(Call& call) {
  call.give(call.apply(kOperation, call.take(0)));
}

// Over any number of inputs.
template <Do kOperation>
void fold(Call& call) {
  Tensor result = call.take(0);
  for (std::size_t i = 1; i < call.inputs.size(); ++i)
    result = call.apply(kOperation, std::move(result), call.take(i));
  call.give(std::move(result));
}

template <Do kOperation>
void swapped(Call& call) {
  call.give(call.apply(kOperation, call.take(1), call.take(0)));
}

// Unless it would enlarge the result's rank.
std::optional<float> known_number(const Tensor& tensor, const Tensor& other) {
  if (!is_known(tensor) || count_of(tensor.shape) != 1 || tensor.rank() > other.rank())
    return std::nullopt;
  return static_cast<float>(number_at(tensor.buffer->data, tensor.type, tensor.offset));
}

// A reciprocal's error is far below the rounding of a result in bf16.
void divide(Call& call) {
  const float inverse = 1 / known_number(call.inputs[1], call.inputs[0]).value_or(0);
  const bool multiplies = call.types[0] == Element::bf16 && std::isnormal(inverse);
  call.give(multiplies ? call.apply(Do::multiply, call.take(0), inverse)
                       : call.apply(Do::divide, call.take(0), call.take(1)));
}

void power(Call& call) {
  const std::optional<float> exponent = known_number(call.inputs[1], call.inputs[0]);
  Tensor x = call.take(0);
  if (exponent == 2 || exponent == 3) {
    Tensor square = call.apply(Do::multiply, x, x);
    call.give(exponent == 2 ? std::move(square) : call.apply(Do::multiply, std::move(square), x));
  } else if (exponent == 0.5F) {
    call.give(call.apply(Do::square_root, std::move(x)));
  } else {
    call.give(
        call.apply(Do::power, std::move(x), converted(call.planner, call.take(1), Element::fp32)));
  }
}

void cast(Call& call) {
  Tensor x = call.take(0);
  if (call.types[0] == Element::boolean && is_floating(x.type))
    x = call.apply(Do::select, std::move(x), 1.0F, 0.0F);
  call.give(converted(call.planner, std::move(x), call.types[0], true));
}

void clip(Call& call) {
  Tensor x = call.take(0);
  if (call.has(1)) x = call.apply(Do::max, std::move(x), call.take(1));
  if (call.has(2)) x = call.apply(Do::min, std::move(x), call.take(2));
  call.give(std::move(x));
}

Tensor affine(Call& call, Tensor x, float factor, float addend) {
  return call.apply(Do::add, call.apply(Do::multiply, std::move(x), factor), addend);
}

Tensor hard_sigmoid(Call& call, Tensor x, float slope, float offset) {
  return call.apply(Do::min, call.apply(Do::max, affine(call, std::move(x), slope, offset), 0.0F),
                    1.0F);
}

// x times `gate(x)`, after a bias if the op has one.
template <Tensor (*kGate)(Call&, const Tensor&)>
void gated(Call& call) {
  const Tensor x = call.has(1) ? adjusted(call, Do::add, call.take(0), call.take(1)) : call.take(0);
  call.give(call.apply(Do::multiply, kGate(call, x), x));
}

Tensor erf_gate(Call& call, const Tensor& x) {
  return affine(call,
                call.apply(Do::erf, call.apply(Do::multiply, x, 1 / std::numbers::sqrt2_v<float>)),
                0.5F, 0.5F);
}

// (1 + tanh(y)) / 2 is sigmoid(2 y).
Tensor tanh_gate(Call& call, const Tensor& x) {
  constexpr float kFactor = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  Tensor quadratic = affine(call, call.apply(Do::multiply, x, x), 0.044715F * kFactor, kFactor);
  return call.apply(Do::sigmoid, call.apply(Do::multiply, std::move(quadratic), x));
}

Tensor gelu_gate(Call& call, const Tensor& x) {
  return call.attributes.text("approximate") == "tanh" ? tanh_gate(call, x) : erf_gate(call, x);
}

Tensor hard_gate(Call& call, const Tensor& x) { return hard_sigmoid(call, x, 1.0F / 6, 0.5F); }

Tensor mish_gate(Call& call, const Tensor& x) {
  return call.apply(Do::tanh, call.apply(Do::softplus, x));
}

template <float kAlpha>
Tensor sigmoid_gate(Call& call, const Tensor& x) {
  return call.apply(Do::sigmoid,
                    call.apply(Do::multiply, x, call.attributes.number("alpha", kAlpha)));
}

void elu(Call& call) {
  const Tensor x = call.take(0);
  const float alpha = call.attributes.number("alpha", 1);
  Tensor below = affine(call, call.apply(Do::exp, call.apply(Do::min, x, 0.0F)), alpha, -alpha);
  call.give(call.apply(Do::add, call.apply(Do::max, x, 0.0F), std::move(below)));
}

}  // namespace

std::span<const Op> elementwise_ops() {
  // clang-format off
  static constexpr auto kOps = std::to_array<Op>({
    {"Add", "a", fold<Do::add>},
    {"Div", "a", divide},
    {"Max", "a", fold<Do::max>},
    {"Min", "a", fold<Do::min>},
    {"Mul", "a", fold<Do::multiply>},
    {"Neg", "a", [](Call& call) { call.give(call.apply(Do::multiply, call.take(0), -1.0F)); }},
    {"Pow", "fx", power},
    {"Sub", "a", fold<Do::subtract>},
    {"Sum", "f", fold<Do::add>},

    {"Abs", "f", unary<Do::absolute>},
    {"Ceil", "f", unary<Do::ceiling>},
    {"Cos", "f", unary<Do::cosine>},
    {"Erf", "f", unary<Do::erf>},
    {"Exp", "f", unary<Do::exp>},
    {"Floor", "f", unary<Do::floor>},
    {"Log", "f", unary<Do::log>},
    {"Reciprocal", "f", [](Call& call) { call.give(call.apply(Do::divide, 1.0F, call.take(0))); }},
    {"Sin", "f", unary<Do::sine>},
    {"Sqrt", "f", unary<Do::square_root>},

    {"And", "b", fold<Do::multiply>},
    {"Cast", "x", cast, Role::moves},
    {"Equal", "a", fold<Do::equal>},
    {"Greater", "a", swapped<Do::less>},
    {"GreaterOrEqual", "a", swapped<Do::less_or_equal>},
    {"IsNaN", "f", unary<Do::is_nan>},
    {"Less", "a", fold<Do::less>},
    {"LessOrEqual", "a", fold<Do::less_or_equal>},
    {"Not", "b", [](Call& call) { call.give(call.apply(Do::subtract, 1.0F, call.take(0))); }},
    {"Or", "b", fold<Do::max>},
    {"Where", "ba", [](Call& call) {
      call.give(call.apply(Do::select, call.take(0), call.take(1), call.take(2))); }},

    {"Clip", "a", clip},
    {"Elu", "f", elu},
    {"Gelu", "f", gated<gelu_gate>},
    {"HardSigmoid", "f", [](Call& call) {
      const Attributes& given = call.attributes;
      call.give(hard_sigmoid(call, call.take(0), given.number("alpha", 0.2F), given.number("beta", 0.5F))); }},
    {"HardSwish", "f", gated<hard_gate>},
    {"LeakyRelu", "f", [](Call& call) {
      call.give(call.apply(Do::leaky_relu, call.take(0), call.attributes.number("alpha", 0.01F))); }},
    {"Mish", "f", gated<mish_gate>},
    {"PRelu", "f", fold<Do::leaky_relu>},
    {"Relu", "f", [](Call& call) { call.give(call.apply(Do::max, call.take(0), 0.0F)); }},
    {"Sigmoid", "f", unary<Do::sigmoid>},
    {"Softplus", "f", unary<Do::softplus>},
    {"Swish", "f", gated<sigmoid_gate<1.0F>>},
    {"Tanh", "f", unary<Do::tanh>},
    {"com.microsoft::BiasGelu", "f", gated<erf_gate>},
    {"com.microsoft::FastGelu", "f", gated<tanh_gate>},
    {"com.microsoft::Gelu", "f", gated<erf_gate>},
    {"com.microsoft::QuickGelu", "f", gated<sigmoid_gate<1.702F>>},
  });
  // clang-format on
  return kOps;
}

}  // namespace mezzo::provider
