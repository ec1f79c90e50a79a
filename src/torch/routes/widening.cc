#include "torch/routes/widening.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <format>

#include "core/formats.h"
#include "kernels/instructions.h"
#include "torch/tensors.h"
#include "torch/warnings.h"

namespace mezzo {
namespace {

std::atomic<std::optional<bool>>& forced() {
  static std::atomic<std::optional<bool>> value;
  return value;
}

bool has_bf16_arithmetic() {
  if (kernels::bf16_instructions() == kernels::Bf16Instructions::none) return false;
  // PyTorch reaches those instructions through oneDNN, which may be absent or held back.
  const auto op =
      c10::Dispatcher::singleton().findSchema({"mkldnn::_is_mkldnn_bf16_supported", ""});
  if (!op) return false;
  c10::Stack stack;
  op->callBoxed(stack);
  return stack.back().toBool();
}

}  // namespace

bool widens(c10::ScalarType type) { return forced().load().value_or(!onednn_has(type)); }

bool has_own_products(c10::ScalarType type) {
  return widens(type) || (type == at::kBFloat16 &&
                          kernels::bf16_instructions() == kernels::Bf16Instructions::avx512);
}

bool onednn_has(c10::ScalarType type) {
  // Even where a CPU has fp16 arithmetic, PyTorch lacks fast backward kernels for it.
  if (type != at::kBFloat16) return false;
  static const bool native = has_bf16_arithmetic();
  return native && at::globalContext().userEnabledMkldnn();
}

void force_widening(std::optional<bool> widen) {
  using enum kernels::Bf16Instructions;
  onednn_has(at::kBFloat16);  // Which remembers its answer.
  forced() = widen;
  kernels::limit_bf16_instructions(widen.value_or(false) ? none : amx);
}

void warn_once_of_widening(c10::ScalarType type) {
  static std::atomic<bool> told = false;
  if (told || !widens(type) || told.exchange(true)) return;
  warn(std::format(
      "PyTorch has no fast {0} arithmetic on this CPU, so mezzo stores {0} and multiplies in "
      "fp32: it will save memory, but its products are no faster than fp32's",
      name_of(find_dtype(type).value_or(Dtype::fp32))));
}

}  // namespace mezzo
