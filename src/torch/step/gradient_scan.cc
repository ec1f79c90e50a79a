#include "torch/step/gradient_scan.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <cmath>
#include <format>
#include <ranges>

#include "mezzo/error.h"
#include "torch/tensors.h"

namespace mezzo {
namespace {

// In double precision, where no square of a finite number overflows.
at::Tensor general_sum_of_squares(const Gradient& gradient) {
  at::Tensor values = gradient.values.detach();
  if (values.is_sparse()) values = widen(values).coalesce();
  if (values.layout() != at::kStrided) values = values.values();
  if (values.is_complex()) values = values.abs();
  return at::linalg_vector_norm(values, 2, std::nullopt, false, at::kDouble)
      .mul(gradient.multiplier)
      .square();
}

}  // namespace

at::Tensor sum_of_squares(const Parameters& parameters) {
  const NoAutocast no_autocast;
  const WithoutMasters without_masters;
  std::unordered_map<at::Device, std::vector<kernels::ScaledGradient>> spans;
  std::unordered_map<at::Device, std::vector<at::Tensor>> others;
  for (const auto& parameter : parameters) {
    if (parameter->overflowed()) return at::scalar_tensor(INFINITY, at::kDouble);
    const Gradient gradient = parameter->gradient();
    if (!gradient.values.defined()) continue;
    if (fits_jobs(gradient.values)) {
      spans[gradient.values.device()].push_back(
          {.values = const_span(gradient.values), .multiplier = gradient.multiplier});
    } else {
      others[gradient.values.device()].push_back(general_sum_of_squares(gradient));
    }
  }
  std::vector<at::Tensor> parts;
  parts.reserve(spans.size() + others.size());
  for (const auto& [device, gradients] : spans) parts.push_back(queue_scan(device, gradients));
  for (const auto& [device, sums] : others) parts.push_back(at::stack(sums).sum());
  at::Tensor sum = parts.empty() ? at::scalar_tensor(0, at::kDouble) : parts[0];
  for (const at::Tensor& part : parts | std::views::drop(1)) {
    sum = part.device() == sum.device() ? sum.add(part) : sum.cpu().add(part.cpu());
  }
  return sum;
}

double gradient_norm(const Parameters& parameters) {
  refuse_capture(parameters);
  for (const auto& parameter : parameters) parameter->adopt_gradient(1);
  return std::sqrt(sum_of_squares(parameters).item<double>());
}

bool has_overflowed(const Parameters& parameters) {
  return !std::isfinite(sum_of_squares(parameters).item<double>());
}

// The last ones come first: an overflow spreads from its source towards the model's inputs.
std::string name_overflowed(const Parameters& parameters) {
  constexpr size_t kMostNames = 5;
  std::string names;
  size_t count = 0;
  for (size_t i = parameters.size(); i-- > 0;) {
    if (!has_overflowed({parameters[i]}) || count++ >= kMostNames) continue;
    const std::string& name = parameters[i]->name();
    names += std::format("{}{}", count > 1 ? ", " : ": ",
                         name.empty() ? std::format("number {}", i) : name);
  }
  return std::format("{} of {} parameters{}{}", count, parameters.size(), names,
                     count > kMostNames ? " and more" : "");
}

void refuse_capture(const Parameters& parameters) {
  const auto on_gpu = std::ranges::find_if(
      parameters, [](const auto& p) { return p->weight().is_cuda() && is_plain(p->weight()); });
  if (on_gpu == parameters.end() || !is_capturing((*on_gpu)->weight().device())) return;
  throw TrainingError(
      "the optimizer's step and master_params cannot be captured in a CUDA graph, where the "
      "learning rate, the loss scale and the count of steps would stay frozen. Capture the forward "
      "and backward passes, and step after each replay");
}

}  // namespace mezzo
