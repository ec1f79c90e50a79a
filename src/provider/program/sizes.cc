#include "provider/program/sizes.h"

#include <algorithm>

#include "provider/ops/integers.h"

namespace mezzo::provider {
namespace {

// Each size has an input, or one that is left out if it is a constant.
void list_sizes(Call& call) {
  const auto& numbers = std::get<Attributes::List>(call.attributes.values.begin()->second);
  Integers sizes(numbers.begin(), numbers.end());
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const Tensor& source = call.inputs[i];
    if (call.has(i) || source.rank() > 0)
      sizes[i] = static_cast<std::int64_t>(source.shape[axis_in(sizes[i], source.rank())]);
  }
  call.give(integer_tensor(
      call.attributes.values.contains("scalar") ? Shape() : Shape{sizes.size()}, sizes));
}

constexpr Op kListSizes = {"list of sizes", "*", list_sizes};

}  // namespace

std::optional<SizeLists::List> SizeLists::list_of(Operand variable) const {
  if (!variable) return std::nullopt;
  if (const auto found = lists_.find(*variable); found != lists_.end()) return found->second;
  const Tensor& constant = constants_[*variable];
  if (!is_integer(constant.type) || constant.rank() > 1 || count_of(constant.shape) > 16)
    return std::nullopt;
  List list = {.is_scalar = constant.rank() == 0};
  for (std::size_t i = 0; i < count_of(constant.shape); ++i) {
    list.sizes.push_back(
        {.number = integer_at(constant.buffer->data, constant.type,
                              constant.offset + (list.is_scalar ? 0 : i * constant.strides[0]))});
  }
  return list;
}

std::optional<SizeLists::List> SizeLists::result_of(const Step& step) const {
  const std::string_view op = step.op->name;
  if (op == "Concat") {
    List all;
    for (const Operand& input : step.inputs) {
      const std::optional<List> part = list_of(input);
      if (!part || part->is_scalar) return std::nullopt;
      std::ranges::copy(part->sizes, std::back_inserter(all.sizes));
    }
    return all;
  }
  std::optional<List> second = step.inputs.size() == 2 ? list_of(step.inputs[1]) : std::nullopt;
  if (!second || second->sizes.size() != 1 || second->sizes[0].variable) return std::nullopt;
  if (const auto shape = shapes_.find(step.inputs[0].value_or(0));
      op == "Gather" && shape != shapes_.end()) {
    second->sizes[0].variable = shape->second;
    return second;
  }
  std::optional<List> first = list_of(step.inputs[0]);
  const bool flattens = op == "Reshape" && second->sizes[0].number == -1;
  if (!first || !(flattens || (op == "Unsqueeze" && first->is_scalar))) return std::nullopt;
  first->is_scalar = false;
  return first;
}

void SizeLists::simplify(Step& step) {
  const Operand output = step.outputs.front();
  if (!output || step.types.front() != Element::int64) return;
  if (step.op->name == "Shape" && step.attributes.integer("start") == 0 &&
      !step.attributes.values.contains("end")) {
    shapes_[*output] = step.inputs[0].value_or(0);
  }
  const std::optional<List> list = result_of(step);
  if (!list) return;
  Attributes::List numbers;
  step.op = &kListSizes;
  step.inputs.clear();
  for (const Size& size : list->sizes) {
    step.inputs.push_back(size.variable);
    numbers.push_back(size.number);
  }
  step.attributes.values = {{"numbers", std::move(numbers)}};
  if (list->is_scalar) step.attributes.values["scalar"];
  lists_[*output] = *list;
}

}  // namespace mezzo::provider
