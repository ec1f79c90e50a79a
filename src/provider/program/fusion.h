#pragma once

// Note [Lazy tensors]
// The result of a source or of an elementwise op is not computed until something asks for its
// address. Until then, each elementwise op that reads it joins the same sweep, also through views.
// The sweep stores just those results that a tensor still refers to. So an op is written as a
// series of calls, and is fused with its neighbours as long as it moves what it has done with.
//
// A result in bf16 is rounded for the ops in its sweep only if it is also stored or compared. Every
// reader of a tensor thus sees the same numbers.

#include <optional>

#include "provider/program/sweep.h"

namespace mezzo::provider {

// NOLINTBEGIN(google-explicit-constructor): so that a call reads as a formula.
struct Argument {
  Argument() = default;
  Argument(Tensor tensor) : tensor(std::move(tensor)) {}
  Argument(float number) : number(number) {}

  Tensor tensor;
  std::optional<float> number;
};
// NOLINTEND(google-explicit-constructor)

// The source's result, in fp32. `order` lays out `shape` as the source's sizes are laid out.
Tensor from_source(Source source, const Shape& shape, const Order& order);

// In fp32, of operands that are floating or boolean, and of which one at least is a tensor.
Tensor apply(Planner& planner, kernels::Operation operation, Argument a, Argument b = {},
             Argument c = {});

// Between floating and boolean types. With `rounds`, even the ops of its own sweep see it rounded.
Tensor retyped(Planner& planner, Tensor tensor, Element type, bool rounds = false);

// Launches the sweep that computes `from`, with a store to `to` in it. That is a new sweep, unless
// `from` is lazy and its own can write such strides.
void store(Planner& planner, Tensor from, const Tensor& to);
bool stores_in_its_sweep(const Tensor& from, const Tensor& to);

// Launches its sweep.
void finish(Planner& planner, std::shared_ptr<Fusion> fusion);

// The rows of a tensor, computed where they are needed and never stored.
struct RowStream {
  std::function<void(std::size_t first, std::size_t count, void* to)> fill;
  std::size_t period = 0;
  std::vector<Tensor> reads;
};

// Takes `rows` over if nothing else reads any result of its sweep, and its source can give rows.
std::optional<RowStream> as_stream(Planner& planner, Tensor& rows, Element type, std::size_t pitch);

// In place of the cast of one of the region's inputs, such as a cache, that input itself.
Tensor uncast(Tensor tensor);

}  // namespace mezzo::provider
