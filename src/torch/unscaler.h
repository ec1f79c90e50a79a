#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>
#include <vector>

#include "kernels/gradients.h"

namespace mezzo {

// The true gradient is `values` times `multiplier`. Without a gradient, `values` is undefined.
struct Gradient {
  at::Tensor values;
  double multiplier = 1;
};

// Collects gradients, and makes true ones of them all at once. None is ready before `run`.
class Unscaler {
 public:
  void add_in_place(const Gradient& gradient);
  // Returns a new tensor in fp32.
  at::Tensor add_widened(const Gradient& gradient);

  void run();

 private:
  void add(const Gradient& gradient, const at::Tensor& result);

  std::unordered_map<at::Device, std::vector<kernels::Unscaling>> jobs_;
  std::vector<at::Tensor> kept_alive_;
};

}  // namespace mezzo
