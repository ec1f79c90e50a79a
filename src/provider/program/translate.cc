#include "provider/program/translate.h"

#include <algorithm>
#include <numbers>
#include <queue>

#include "core/formats.h"
#include "mezzo/error.h"
#include "provider/contract.h"
#include "provider/idioms.h"
#include "provider/ops/convolution.h"
#include "provider/ops/rows.h"
#include "provider/ops/views.h"

// An op's own operands are prepared before its source, so that all that follows can be fused.

namespace mezzo::provider {
namespace {

using Do = kernels::Operation;
using kernels::RowReduction;

// A view with one result.
std::size_t add_view(Builder& b, std::vector<std::size_t> inputs, const auto& view) {
  return b.add(View([view](const Host& host, Inputs in) { return std::vector{view(host, in)}; }),
               std::move(inputs));
}

std::size_t channel_input(Builder& b, std::size_t index) {
  return add_view(b, {b.input(index), b.input(0)}, [](const Host&, Inputs in) {
    const Shape& images = in[1]->shape;
    return per_channel(*in[0], images.size() > 1 ? images[1] : 1, images.size());
  });
}

bool flag(const Builder& b, std::string_view name) {
  return b.node().attribute<std::int64_t>(name) != 0;
}

std::int64_t axis(const Builder& b, std::int64_t otherwise) {
  return b.node().attribute("axis", otherwise);
}

std::size_t scaled(Builder& b, std::size_t x, float factor) {
  return factor == 1 ? x : b.add(Do::multiply, {x, b.number(factor)});
}

// Elementwise ops.

template <Do kOperation, std::size_t kOperands>
void plain(Builder& b) {
  std::vector<std::size_t> operands(kOperands);
  for (std::size_t i = 0; i < kOperands; ++i) operands[i] = b.input(i);
  b.add(kOperation, std::move(operands));
}

void clip(Builder& b) {
  std::size_t x = b.add(Conversion(), {b.input(0)});
  if (b.node().input(1)) x = b.add(Do::max, {x, b.input(1)});
  if (b.node().input(2)) b.add(Do::min, {x, b.input(2)});
}

std::size_t hard_sigmoid(Builder& b, float slope, float offset) {
  const std::size_t line = b.add(Do::add, {scaled(b, b.input(0), slope), b.number(offset)});
  return b.add(Do::min, {b.add(Do::max, {line, b.number(0)}), b.number(1)});
}

void gelu(Builder& b) {
  const std::size_t x = b.input(0);
  std::size_t curve = 0;
  if (b.node().attribute<std::string>("approximate") == "tanh") {
    const std::size_t cubic = scaled(b, b.add(Do::power, {x, b.number(3)}), 0.044715F);
    const float factor = std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
    curve = b.add(Do::tanh, {scaled(b, b.add(Do::add, {x, cubic}), factor)});
  } else {
    curve = b.add(Do::erf, {scaled(b, x, 1 / std::numbers::sqrt2_v<float>)});
  }
  b.add(Do::multiply, {scaled(b, b.add(Do::add, {curve, b.number(1)}), 0.5F), x});
}

void batch_norm(Builder& b) {
  // With those it goes to the CPU provider, which crashes without them.
  if (flag(b, "training_mode")) throw InputError("in training mode it needs all three outputs");
  const std::size_t scale = channel_input(b, 1);
  const std::size_t bias = channel_input(b, 2);
  const std::size_t mean = channel_input(b, 3);
  const std::size_t variance =
      b.add(Do::add, {channel_input(b, 4), b.number(b.node().attribute("epsilon", 1e-5F))});
  const std::size_t factor = b.add(Do::divide, {scale, b.add(Do::square_root, {variance})});
  b.add(Do::add, {b.add(Do::multiply, {b.add(Do::subtract, {b.input(0), mean}), factor}), bias});
}

// Sources.

Tensor gemm_operand(const Tensor& tensor, bool transposed) {
  if (tensor.rank() != 2) throw InputError("it needs a matrix, but got " + text_of(tensor.shape));
  return transposed ? permuted(tensor, {1, 0}) : tensor;
}

std::size_t product(Builder& b) {
  const auto operand = [is_gemm = b.node().op == "Gemm"](const Tensor* tensor, bool transposed) {
    return is_gemm ? gemm_operand(*tensor, transposed) : *tensor;
  };
  const bool turns_left = flag(b, "transA");
  const bool turns_right = flag(b, "transB");
  if (const auto weight = b.weight(1, turns_right)) {
    return b.add(Kernel([=](const Host& host, Inputs in) {
                   return matmul(host, operand(in[0], turns_left), *weight);
                 }),
                 {b.input(0)});
  }
  return b.add(Kernel([=](const Host& host, Inputs in) {
                 return matmul(host, operand(in[0], turns_left), operand(in[1], turns_right));
               }),
               {b.input(0), b.uncast_input(1)});
}

void gemm(Builder& b) {
  const float beta = b.node().attribute("beta", 1.0F);
  const Operand addend = b.node().input(2) && beta != 0 ? scaled(b, b.input(2), beta) : Operand();
  const std::size_t sums = scaled(b, product(b), b.node().attribute("alpha", 1.0F));
  if (addend) b.adjust(Do::add, sums, *addend);
}

Sliding sliding_of(const Node& node) {
  return {.kernel = node.attribute<Integers>("kernel_shape"),
          .strides = node.attribute<Integers>("strides"),
          .dilations = node.attribute<Integers>("dilations"),
          .pads = node.attribute<Integers>("pads"),
          .auto_pad = node.attribute<std::string>("auto_pad"),
          .ceil_mode = node.attribute<std::int64_t>("ceil_mode") != 0};
}

// Constant weights are not read here, or the program would keep them beside their packed form.
std::size_t filter_bias(Builder& b, const std::optional<Tensor>& weights) {
  const auto view = [known = weights ? weights->shape : Shape()](const Host&, Inputs in) {
    const Shape& filters = in.size() > 1 ? in[1]->shape : known;
    return per_channel(*in[0], filters.empty() ? 0 : filters[0], filters.size());
  };
  return add_view(b, weights ? std::vector{b.input(2)} : std::vector{b.input(2), b.input(1)}, view);
}

void convolution(Builder& b) {
  const auto weights = b.constant_input(1);
  const Operand bias = b.node().input(2) ? filter_bias(b, weights) : Operand();
  const Sliding sliding = sliding_of(b.node());
  const auto groups = b.node().attribute<std::int64_t>("group", 1);
  std::size_t sums = 0;
  if (weights) {
    const Filters filters(loading_host(), *weights, groups);
    sums = b.add(Kernel([=](const Host& host, Inputs in) {
                   return convolve(host, *in[0], filters, sliding);
                 }),
                 {b.input(0)});
  } else {
    sums = b.add(Kernel([=](const Host& host, Inputs in) {
                   return convolve(host, *in[0], Filters(host, *in[1], groups), sliding);
                 }),
                 {b.input(0), b.input(1)});
  }
  if (bias) b.add(Do::add, {sums, *bias});
}

template <Pooling kPooling>
void pooling(Builder& b) {
  const Pooling kind = flag(b, "count_include_pad") ? Pooling::average_with_padding : kPooling;
  b.add(Kernel([kind, sliding = sliding_of(b.node())](const Host& host, Inputs in) {
          return pool(host, *in[0], kind, sliding);
        }),
        {b.input(0)});
}

template <RowReduction kReduction>
void trailing_axes(Builder& b) {
  const auto kernel = [first = axis(b, -1), epsilon = b.node().attribute("epsilon", 1e-5F)](
                          const Host& host, Inputs in) {
    return reduce_trailing_axes(host, *in[0], kReduction, first, epsilon);
  };
  std::size_t result = b.add(Kernel(kernel), {b.input(0)});
  if (b.node().input(1)) result = b.adjust(Do::multiply, result, b.input(1));
  if (b.node().input(2)) b.adjust(Do::add, result, b.input(2));
}

void softmax_op(Builder& b) {
  const auto kernel = [along = axis(b, -1)](const Host& host, Inputs in) {
    return softmax(host, *in[0], along);
  };
  b.add(Kernel(kernel), {b.input(0)});
}

void mean_op(Builder& b) {
  const bool keeps = b.node().attribute<std::int64_t>("keepdims", 1) != 0;
  b.add(Kernel([=](const Host& host, Inputs in) { return mean_of_last_axis(host, *in[0], keeps); }),
        {b.input(0)});
}

// Views.

void reshape_op(Builder& b) {
  add_view(b, {b.input(0), b.input(1)}, [zero = flag(b, "allowzero")](const Host& host, Inputs in) {
    return reshape(host, *in[0], integers_of(*in[1]), zero);
  });
}

void flatten_op(Builder& b) {
  add_view(b, {b.input(0)}, [first = axis(b, 1)](const Host& host, Inputs in) {
    return flatten(host, *in[0], first);
  });
}

void transpose_op(Builder& b) {
  add_view(b, {b.input(0)}, [axes = b.node().attribute<Integers>("perm")](const Host&, Inputs in) {
    return transpose(*in[0], axes);
  });
}

void split_op(Builder& b) {
  const auto view = [along = axis(b, 0), parts = b.node().outputs.size()](const Host&, Inputs in) {
    return split(*in[0], along, in.size() > 1 ? integers_of(*in[1]) : Integers(), parts);
  };
  b.add(View(view),
        b.node().input(1) ? std::vector{b.input(0), b.input(1)} : std::vector{b.input(0)});
}

// Whether the provider takes every node of an op, or only those that suit their neighbours.
enum class Taken : std::uint8_t { always, sometimes };

struct Op {
  Op(Kind kind, void (*add_steps)(Builder&), Taken taken = Taken::always)
      : kind(kind), add_steps(add_steps), taken(taken) {}

  Kind kind;
  void (*add_steps)(Builder&);
  Taken taken;
};

// The provider's ops, as they are from opset 13 on, before which a model has no bf16.
const std::map<std::string_view, Op>& ops() {
  using enum Kind;
  using enum Taken;
  // clang-format off
  static const std::map<std::string_view, Op> table = {
    {"Add", {elementwise, plain<Do::add, 2>}},
    {"BatchNormalization", {elementwise, batch_norm}},
    {"Cast", {elementwise, [](Builder& b) { b.add(Conversion(), {b.input(0)}); }, sometimes}},
    {"Clip", {elementwise, clip}},
    {"Div", {elementwise, plain<Do::divide, 2>}},
    {"Erf", {elementwise, plain<Do::erf, 1>}},
    {"Gelu", {elementwise, gelu}},
    {"HardSigmoid", {elementwise, [](Builder& b) {
      hard_sigmoid(b, b.node().attribute("alpha", 0.2F), b.node().attribute("beta", 0.5F)); }}},
    {"HardSwish", {elementwise, [](Builder& b) {
      b.add(Do::multiply, {hard_sigmoid(b, 1.0F / 6, 0.5F), b.input(0)}); }}},
    {"IsNaN", {elementwise, plain<Do::is_nan, 1>}},
    {"LeakyRelu", {elementwise, [](Builder& b) {
      b.add(Do::leaky_relu, {b.input(0), b.number(b.node().attribute("alpha", 0.01F))}); }}},
    {"Mul", {elementwise, plain<Do::multiply, 2>}},
    {"Neg", {elementwise, [](Builder& b) { scaled(b, b.input(0), -1); }}},
    {"Pow", {elementwise, plain<Do::power, 2>}},
    {"PRelu", {elementwise, plain<Do::leaky_relu, 2>}},
    {"Reciprocal", {elementwise, [](Builder& b) { b.add(Do::divide, {b.number(1), b.input(0)}); }}},
    {"Relu", {elementwise, [](Builder& b) { b.add(Do::max, {b.input(0), b.number(0)}); }}},
    {"Sigmoid", {elementwise, plain<Do::sigmoid, 1>}},
    {"Sqrt", {elementwise, plain<Do::square_root, 1>}},
    {"Sub", {elementwise, plain<Do::subtract, 2>}},
    {"Tanh", {elementwise, plain<Do::tanh, 1>}},
    {"Where", {elementwise, plain<Do::select, 3>}},

    {"AveragePool", {source, pooling<Pooling::average>}},
    {"Conv", {source, convolution}},
    {"Gemm", {source, gemm}},
    {"GlobalAveragePool", {source, pooling<Pooling::average>}},
    {"GlobalMaxPool", {source, pooling<Pooling::largest>}},
    {"LayerNormalization", {source, trailing_axes<RowReduction::standardize>}},
    {"MatMul", {source, [](Builder& b) { product(b); }}},
    {"MaxPool", {source, pooling<Pooling::largest>}},
    {"ReduceMean", {source, mean_op, sometimes}},
    {"RMSNormalization", {source, trailing_axes<RowReduction::rescale>}},
    {"Softmax", {source, softmax_op}},
    {kFlatSoftmax, {source, trailing_axes<RowReduction::softmax>, sometimes}},
    {kRescale, {source, trailing_axes<RowReduction::rescale>, sometimes}},
    {kStandardize, {source, trailing_axes<RowReduction::standardize>, sometimes}},

    {"Flatten", {view, flatten_op, sometimes}},
    {"Reshape", {view, reshape_op, sometimes}},
    {"Split", {view, split_op, sometimes}},
    {"Transpose", {view, transpose_op, sometimes}},
  };
  // clang-format on
  return table;
}

// Elementwise nodes run as soon as they can, the newest first. So those that can be fused follow
// their source, and find their other operands ready.
std::vector<std::size_t> running_order(const Graph& region) {
  std::vector<std::size_t> waiting(region.nodes.size());
  for (const Value& value : region.values) {
    for (const std::size_t consumer : value.consumers) waiting[consumer] += value.producer ? 1 : 0;
  }
  std::vector<std::size_t> order;
  // The lowest comes first: by kind, then by time, then by number.
  using Rank = std::tuple<Kind, std::ptrdiff_t, std::size_t>;
  std::priority_queue<Rank, std::vector<Rank>, std::greater<>> ready;
  const auto make_ready = [&](std::size_t id) {
    const Kind kind = kind_of(region.nodes[id]);
    ready.emplace(kind, kind == Kind::source ? 0 : -std::ssize(order), id);
  };
  for (std::size_t id = 0; id < waiting.size(); ++id) {
    if (waiting[id] == 0) make_ready(id);
  }
  while (!ready.empty()) {
    const std::size_t id = order.emplace_back(std::get<2>(ready.top()));
    ready.pop();
    for (const Operand& output : region.nodes[id].outputs) {
      if (!output) continue;
      for (const std::size_t consumer : region.values[*output].consumers) {
        if (--waiting[consumer] == 0) make_ready(consumer);
      }
    }
  }
  return order;
}

}  // namespace

Kind kind_of(const Node& node) {
  const auto found = ops().find(node.op);
  return found == ops().end() ? Kind::unknown : found->second.kind;
}

Program translate(const Graph& region, const std::vector<std::string>& inputs,
                  const std::vector<std::string>& outputs, Weights& weights) {
  Builder builder(region, weights);
  for (const std::size_t id : running_order(region)) {
    const Node& node = region.nodes[id];
    try {
      builder.start(node);
      ops().at(node.op).add_steps(builder);
      builder.end();
    } catch (const InputError& error) {
      throw InputError(label_of(node) + ": " + error.what());
    }
  }
  return std::move(builder).finish(inputs, outputs);
}

}  // namespace mezzo::provider

bool mezzo::provider_computes(std::string_view op, std::span<const std::int32_t> types,
                              std::size_t outputs) {
  const auto found = provider::ops().find(op);
  const auto is_taken = [](std::int32_t type) {
    return type == traits_of(Dtype::fp32).onnx_type || type == traits_of(Dtype::bf16).onnx_type;
  };
  return found != provider::ops().end() && found->second.taken == provider::Taken::always &&
         outputs == 1 && !types.empty() &&
         std::ranges::all_of(types.subspan(op == "Where" ? 1 : 0), is_taken);
}
