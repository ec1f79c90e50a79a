#include "provider/ops/op.h"

#include <algorithm>
#include <format>
#include <unordered_map>

#include "mezzo/error.h"
#include "provider/ops/integers.h"

namespace mezzo::provider {
namespace {

bool fits(char letter, std::int32_t onnx_type) {
  if (onnx_type == Signature::kLeftOut) return true;
  const Element type = element_of(onnx_type);
  switch (letter) {
    case '*':
      return true;
    case '-':
      return false;
    case 'a':
    case 'x':
      return type != Element::other;
    case 'i':
      return is_integer(type);
    case 'b':
      return type == Element::boolean;
    default:
      return is_floating(type);
  }
}

bool all_fit(std::string_view letters, const Signature::Types& types) {
  for (std::size_t i = 0; i < types.size(); ++i) {
    if (!fits(letters[std::min(i, letters.size() - 1)], types[i])) return false;
  }
  return !types.empty();
}

}  // namespace

Tensor Call::take(std::size_t index) {
  if (!has(index)) throw InputError(std::format("it lacks input {}", index));
  return std::move(inputs[index]);
}

Integers Call::integers(std::size_t index, std::string_view attribute) {
  if (has(index)) return integers_of(planner, inputs[index]);
  const Attributes::List list = attributes.list(attribute);
  return {list.begin(), list.end()};
}

Tensor Call::apply(kernels::Operation operation, Argument a, Argument b, Argument c) {
  if (is_integer(a.tensor.type) || is_integer(b.tensor.type))
    return apply_to_integers(planner, operation, {a, b, c});
  return provider::apply(planner, operation, std::move(a), std::move(b), std::move(c));
}

const Op* find_op(const Signature& signature) {
  static const auto ops = [] {
    std::unordered_map<std::string_view, const Op*> all;
    for (const auto list :
         {attention_ops(), convolution_ops(), elementwise_ops(), integer_ops(), matmul_ops(),
          movement_ops(), norm_ops(), pooling_ops(), recurrent_ops(), reduction_ops(), resize_ops(),
          rotary_ops(), view_ops()}) {
      for (const Op& op : list) all[op.name] = &op;
    }
    return all;
  }();
  const auto found = ops.find(signature.op);
  if (found == ops.end()) return nullptr;
  const Op& op = *found->second;
  const bool suits = all_fit(op.inputs, signature.inputs) &&
                     all_fit(op.outputs, signature.outputs) &&
                     (op.accepts == nullptr || op.accepts(signature.attributes));
  return suits ? &op : nullptr;
}

bool is_of_integers(const Op& op, const Signature& signature) {
  for (std::size_t i = 0; i < signature.inputs.size(); ++i) {
    if (op.input(i) == 'a' && is_integer(element_of(signature.inputs[i]))) return true;
  }
  return is_integer(element_of(signature.outputs.front()));
}

Tensor per_channel(Tensor vector, std::size_t channels, std::size_t rank) {
  if (vector.shape != Shape{channels}) {
    throw InputError(
        std::format("it needs one number for each of {} channels, but got the shape {}", channels,
                    text_of(vector.shape)));
  }
  while (vector.rank() + 1 < rank) vector = with_axis(std::move(vector), 1);
  return vector;
}

Tensor adjusted(Call& call, kernels::Operation operation, Tensor x, Tensor parameter) {
  parameter = expanded(std::move(parameter), x.shape);
  return call.apply(operation, std::move(x), std::move(parameter));
}

}  // namespace mezzo::provider

bool mezzo::provider_computes(const Signature& signature) {
  const provider::Op* op = provider::find_op(signature);
  return op != nullptr && !provider::is_of_integers(*op, signature);
}
