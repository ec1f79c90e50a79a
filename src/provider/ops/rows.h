#pragma once

// Softmax, norms and means. Their sources refer to `host`.

#include <cstdint>

#include "kernels/nn/reductions.h"
#include "provider/program/sweep.h"

namespace mezzo::provider {

Source softmax(const Host& host, const Tensor& input, std::int64_t axis);

// Over the axes from `axis` on. A norm has no scale and no bias.
Source reduce_trailing_axes(const Host& host, const Tensor& input, kernels::RowReduction reduction,
                            std::int64_t axis, float epsilon);

Source mean_of_last_axis(const Host& host, const Tensor& input, bool keeps_axis);

}  // namespace mezzo::provider
