#include "provider/ops/views.h"

#include <algorithm>
#include <format>

#include "mezzo/error.h"
#include "provider/program/sweep.h"

namespace mezzo::provider {
namespace {

[[noreturn]] void refuse(const Tensor& input, const char* action, const Integers& list) {
  std::string text;
  for (const std::int64_t number : list)
    text += (text.empty() ? "" : ", ") + std::to_string(number);
  throw InputError(
      std::format("a tensor of shape {} cannot be {} [{}]", text_of(input.shape), action, text));
}

}  // namespace

Integers integers_of(const Tensor& tensor) {
  const auto* first = static_cast<const std::int64_t*>(tensor.data);
  return {first, first + count_of(tensor.shape)};
}

Tensor reshape(const Host& host, const Tensor& input, const Integers& sizes, bool allows_zero) {
  Shape shape;
  std::optional<std::size_t> open;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const bool copies = sizes[i] == 0 && !allows_zero;
    if (sizes[i] < -1 || (sizes[i] == -1 && open) || (copies && i >= input.rank())) {
      refuse(input, "reshaped to", sizes);
    }
    if (sizes[i] == -1) open = i;
    shape.push_back(copies ? input.shape[i] : std::abs(sizes[i]));
  }
  const std::size_t count = count_of(input.shape);
  const std::size_t known = count_of(shape);
  if (open && known > 0) shape[*open] = count / known;
  if (open && known == 0) {
    // As the CPU provider does: the axes that are empty on both sides cancel out.
    const auto filled = [](Shape sizes) {
      std::erase(sizes, 0);
      return count_of(sizes);
    };
    shape[*open] = filled(input.shape) / filled(shape);
  }
  if (count_of(shape) != count) refuse(input, "reshaped to", sizes);
  return reshaped(host, input, shape);
}

Tensor flatten(const Host& host, const Tensor& input, std::int64_t axis) {
  const std::size_t first = axis == std::ssize(input.shape) ? axis : axis_in(axis, input.rank());
  const auto split = input.shape.begin() + static_cast<std::ptrdiff_t>(first);
  return reshaped(
      host, input,
      {count_of(Shape(input.shape.begin(), split)), count_of(Shape(split, input.shape.end()))});
}

Tensor transpose(const Tensor& input, const Integers& axes) {
  const Order all = row_major(input.rank());
  const Order order =
      axes.empty() ? Order(all.rbegin(), all.rend()) : Order(axes.begin(), axes.end());
  if (!std::ranges::is_permutation(order, all)) refuse(input, "transposed by", axes);
  return permuted(input, order);
}

std::vector<Tensor> split(const Tensor& input, std::int64_t axis, Integers sizes,
                          std::size_t parts) {
  const std::size_t along = axis_in(axis, input.rank());
  const auto length = static_cast<std::int64_t>(input.shape[along]);
  if (sizes.empty()) {
    sizes.assign(parts, static_cast<std::int64_t>(kernels::divide_up(length, parts)));
    sizes.back() = length - ((std::ssize(sizes) - 1) * sizes.front());
  }
  std::vector<Tensor> results;
  std::int64_t start = 0;
  for (const std::int64_t size : sizes) {
    if (size < 0 || size > length - start) refuse(input, "split into", sizes);
    Tensor& part = results.emplace_back(input);
    part.data = input.at(start * input.strides[along]);
    part.shape[along] = size;
    start += size;
  }
  if (start != length || sizes.size() != parts) refuse(input, "split into", sizes);
  return results;
}

Tensor per_channel(const Tensor& vector, std::size_t channels, std::size_t rank) {
  if (vector.shape != Shape{channels}) {
    throw InputError(
        std::format("it needs one number for each of {} channels, but got the shape {}", channels,
                    text_of(vector.shape)));
  }
  Tensor result = vector;
  result.shape.resize(std::max<std::size_t>(rank, 2) - 1, 1);
  result.strides.resize(result.rank(), 1);
  return result;
}

}  // namespace mezzo::provider
