#pragma once

// The plain numbers among an op's arguments, where the op's type cannot hold them.

#include <optional>

#include "mezzo/dtype.h"
#include "torch/cast/call.h"

namespace mezzo {

// One of Python's numbers, as fp32 would see it. Nothing for any other value.
std::optional<double> finite_number(const c10::IValue& value);

// Whether it is of the size that masks are made of.
bool is_huge(double number);

// Whether the format would make another, whole number of it: of a large position, of 1 - 1e-4, or
// of one that is past its range.
bool is_spoilt(double number, Dtype dtype);

// What `fit_numbers` makes of a number that is to be written as it is.
double fitted_fill(double number, Dtype dtype);

// The nearest finite number of the format on that side.
double round_up(double number, Dtype dtype);
double round_down(double number, Dtype dtype);

// Whether the format may lack some of its values. bf16 holds each integer up to 256.
bool has_large_integers(const at::Tensor& tensor);

// Whether running in `dtype` would defeat one of the call's numbers, as it would a bound of
// 1 - 1e-4 or an epsilon of 1e-8. Of an op that writes, only those count that `fit_numbers` cannot
// mend.
bool loses_number(const Call& call, Dtype dtype);

// Whether one of its numbers `is_huge`.
bool has_huge_number(const Call& call);

// Replaces the call's numbers by ones that `dtype` holds: what is finite stays finite, what is not
// zero does not become zero, and bounds move inwards.
void fit_numbers(Call& call, Dtype dtype);

}  // namespace mezzo
