#pragma once

// The error of one output. Each is infinite if the two differ in their types, in their NaNs and
// infinities, or, but for `spectral_distance`, in their shapes. An output that is not floating has
// only the share of its elements that differ.

#include <span>

#include "mezzo/onnx_metric.h"

namespace mezzo::onnx {

// Relative, or absolute where the expected numbers are all zero.
double distance(const Arrays& expected, const Arrays& actual);
double distance(std::span<const float> expected, std::span<const float> actual);

// The rest take floating arrays that have a finite `distance`, but for their shapes.

// The worst relative L2 distance of a channel: of the numbers that share an index on one axis. A
// channel counts as having a root mean square of at least `floor`, or less if the array has.
double channel_distance(const Array& expected, const Array& actual, double floor);

// The largest share of changed numbers in a channel that holds whole numbers. If all the array's
// numbers are whole, that may be chance, so they count only if it is `known` to hold ids.
double changed_ids(const Array& expected, const Array& actual, bool known);

// A row runs along the last axis whose size is not 1. Both give the worst row's.
std::size_t row_length(const Array& array);
double cosine_distance(const Array& expected, const Array& actual);
double spectral_distance(const Array& expected, const Array& actual);

// The classes lie along the last axis, or along the channels of images. Both give the mean.
double top1_distance(const Array& expected, const Array& actual);
double kl_divergence(const Array& expected, const Array& actual);

// False if the arrays are empty, or hold only NaNs and infinities.
bool has_numbers(const Arrays& arrays);

}  // namespace mezzo::onnx
