#pragma once

#include "kernels/conv/images.h"
#include "torch/tensors.h"

namespace mezzo {

// Of a dense tensor with four dimensions.
template <class Pointer>
kernels::DenseImages<Pointer> images_at(Pointer data, const at::Tensor& tensor,
                                        bool channels_last = false) {
  const auto size = [&](int64_t axis) { return static_cast<size_t>(tensor.size(axis)); };
  return {.data = data,
          .dtype = dtype_of(tensor),
          .count = size(0),
          .channels = size(1),
          .height = size(2),
          .width = size(3),
          .channels_last = channels_last};
}

}  // namespace mezzo
