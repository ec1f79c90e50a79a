#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace mezzo {

// Returns the loss of each of the dense rows of `logits`. Given fp32 `factors`, it also replaces
// each row by the gradient of its loss times its factor. Nothing, and no change, unless all are on
// the host and every target is a class or `ignored`.
std::optional<at::Tensor> replace_by_slopes(const at::Tensor& logits, const at::Tensor& targets,
                                            const std::optional<at::Tensor>& factors,
                                            std::int64_t ignored, double smoothing);

}  // namespace mezzo
