#pragma once

// Moves numbers between layouts and types. An op should move a lazy tensor in, so that its own
// sweep can write it to where it belongs.

#include <vector>

#include "provider/program/fusion.h"

namespace mezzo::provider {

// Both have one shape, and `to` has memory. Integers keep their type.
void copy(Planner& planner, Tensor from, const Tensor& to);

// Whether copying would transpose enough numbers to repay a kernel for that.
bool crosses(const Tensor& from, const Tensor& to);

// `copy` for such tensors. If `to` is longer along its innermost axis, which must then have four
// elements, the rest gets zeros.
void copy_crossing(Planner& planner, const Tensor& from, const Tensor& to);

// These copy only if they have to.
Tensor arranged(Planner& planner, Tensor tensor, Element type, const Order& order);
Tensor reshaped(Planner& planner, Tensor tensor, const Shape& shape);

// With zeros, or the one number in `fill`, before and after each axis. A negative number cuts off.
struct Margins {
  explicit Margins(std::size_t rank) : before(rank), after(rank) {}

  Integers before;
  Integers after;
};
Tensor padded(Planner& planner, Tensor tensor, const Margins& margins, Element type,
              const Order& order, const Tensor& fill = {});

// For each index of an axis of the result, that of the tensor, or kZeros. An empty optional leaves
// the axis as it is.
using AxisMap = std::optional<std::vector<std::int64_t>>;
inline constexpr std::int64_t kZeros = -1;
Tensor remapped(Planner& planner, Tensor tensor, const std::vector<AxisMap>& maps);

Tensor concatenated(Planner& planner, Tensors parts, std::size_t axis);

}  // namespace mezzo::provider
