#include "torch/routes/native.h"

#include "torch/routes/graph_ops.h"
#include "torch/routes/widening.h"

namespace mezzo {
namespace {

// A test may force the native route on a CPU where oneDNN lacks the type. That is of no concern
// while ops are only traced or watched.
bool reaches_onednn(const at::Tensor& input) {
  return !widens(input.scalar_type()) && (onednn_has(input.scalar_type()) || !is_plain(input));
}

// A convolution along one of its axes.
struct Slide {
  c10::SymInt input;
  c10::SymInt taps;
  c10::SymInt stride;
  c10::SymInt padding;
  c10::SymInt dilation;
  c10::SymInt output_padding;
  bool transposed;
};

// (input, weight, bias, stride, padding, dilation, transposed, output_padding)
Slide slide_along(std::span<c10::IValue> a, int64_t axis) {
  // One number stands for all axes, and a list of a wrong length is for PyTorch to report.
  const auto setting = [&](size_t position) {
    const c10::ArrayRef<c10::IValue> values = a[position].toListRef();
    return values.empty() ? c10::SymInt(0) : values[axis % std::ssize(values)].toSymInt();
  };
  return {.input = a[0].toTensor().sym_size(2 + axis),
          .taps = a[1].toTensor().sym_size(2 + axis),
          .stride = setting(3),
          .padding = setting(4),
          .dilation = setting(5),
          .output_padding = setting(7),
          .transposed = a[6].toBool()};
}

bool is_less(const c10::SymInt& a, const c10::SymInt& b) {
  return TORCH_GUARD_OR_FALSE(a.sym_lt(b));
}

// There oneDNN's bf16 kernel for the weight's gradient returns whatever was in memory. Only padding
// makes such a map possible. A transposed convolution runs that kernel over its output.
bool has_small_map(const Slide& s) {
  if (!is_less(0, s.padding)) return false;
  const c10::SymInt filter = ((s.taps - 1) * s.dilation) + 1;
  const c10::SymInt output =
      ((s.input - 1) * s.stride) + filter + s.output_padding - (s.padding * 2);
  const auto is_small = [&](const c10::SymInt& map) {
    return is_less(map, filter) || is_less(map, s.padding + 1);
  };
  return is_small(s.input) || (s.transposed && is_small(output));
}

bool has_channels_last(const at::Tensor& tensor) {
  return tensor.suggest_memory_format() != at::MemoryFormat::Contiguous;
}

}  // namespace

bool multiplies_natively(const Call& call) { return !widens(data_type(call)); }

bool leaves_product_to_torch(const Call& call) {
  return multiplies_natively(call) && !(has_own_products(data_type(call)) && fits_graph_ops(call));
}

// (query, key, value). The flash kernel's backward adds up in 16 bits what each block of 256
// queries gives to a key, over all the heads that share it, and what each block of 512 keys gives
// to a query.
bool attends_natively(const Call& call) {
  constexpr int64_t kMostBlocks = 128;  // Such a sum is off by about 1% in bf16.
  const std::span<c10::IValue> a = call.arguments();
  const at::Tensor& query = a[0].toTensor();
  const at::Tensor& key = a[1].toTensor();
  if (widens(query.scalar_type())) return false;
  const bool trains =
      records_gradient(query) || records_gradient(key) || records_gradient(a[2].toTensor());
  if (!trains || query.dim() != 4 || key.dim() != 4 || query.is_nested() || key.is_nested()) {
    return true;
  }
  const c10::SymInt query_blocks = query.sym_size(1) * ((query.sym_size(2) + 255) / 256);
  return !is_less(key.sym_size(1) * kMostBlocks, query_blocks) &&
         !is_less(kMostBlocks * 512, key.sym_size(2));
}

bool convolves_natively(const Call& call) {
  const at::Tensor& input = call.arguments()[0].toTensor();
  const at::Tensor& weight = call.arguments()[1].toTensor();
  if (!reaches_onednn(input)) return false;
  for (int64_t axis = 0; axis + 2 < std::min(input.dim(), weight.dim()); ++axis) {
    const Slide slide = slide_along(call.arguments(), axis);
    const bool passes_onednn_by = slide.transposed && !is_less(slide.output_padding, slide.stride);
    if (passes_onednn_by || (records_gradient(weight) && has_small_map(slide))) return false;
    // With the channels last, oneDNN gets the weight's gradient wrong if the rows are dilated, and
    // may crash or give wrong results if one stride is longer than the map.
    const bool dilates_rows = axis + 3 < input.dim() && is_less(1, slide.dilation);
    const bool is_doubtful = (dilates_rows && records_gradient(weight)) ||
                             (!slide.transposed && is_less(slide.input, slide.stride));
    if (is_doubtful && (has_channels_last(input) || has_channels_last(weight))) return false;
  }
  return true;
}

// PyTorch gives oneDNN only LSTMs that are not packed and have no projection.
bool recurs_natively(const Call& call) {
  const at::Tensor& input = call.arguments()[0].toTensor();
  if ((has_own_products(input.scalar_type()) && fits_kernels(call)) ||
      call.facts().name != "aten::lstm" || call.op().schema().overload_name() == "data" ||
      !reaches_onednn(input)) {
    return false;
  }
  const c10::ArrayRef<c10::IValue> states = call.arguments()[1].toListRef();
  return states.size() == 2 && states[0].toTensor().sym_sizes() == states[1].toTensor().sym_sizes();
}

}  // namespace mezzo
