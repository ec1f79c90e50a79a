#include "onnx/plan/targets.h"

#include <algorithm>
#include <array>
#include <format>
#include <limits>

#include "core/text.h"
#include "onnx/plan/fp32_constraints.h"
#include "onnx/plan/fusions.h"
#include "onnx/plan/target_kernels.h"

namespace mezzo::onnx {
namespace {

using enum Dtype;
using enum Target;

bool splits_heads_or_returns_scores(const Graph& /*graph*/, const Node& node) {
  return attribute_of(node, "q_num_heads") || node.outputs.size() > 3;
}

bool reduces(const Graph& /*graph*/, const Node& node) { return scatters_with_reduction(node); }

bool is_cubic(const Graph& /*graph*/, const Node& node) {
  return attribute_of(node, "mode") == ArgumentValue("cubic");
}

// The kernel counts positions in the type of its data, and fp16 counts to 2,048.
bool may_count_too_far(const Graph& graph, const Node& node) {
  const auto& shape = graph.values[node.outputs[0].value].shape;
  return !shape || shape->size() < 3 ||
         std::ranges::any_of(
             std::span(*shape).subspan(2),
             [](std::int64_t size) { return size < 0 || size > 2000; });
}

struct Kernels {
  Target target;
  Dtype dtype;
  Words ops;
  Support of_others;
};

// A kernel that exists, but stops or computes something else.
struct Fault {
  Target target;
  Dtype dtype;
  Words ops;
  bool (*when)(const Graph&, const Node&) = nullptr;
};

struct NarrowSum {
  Target target;
  Words ops;
  Summation summation;
  std::string_view flag;  // If set, the row holds only where this attribute is.
};

struct Formulas {
  Target target;
  Words ops;
  bool lose_digits;
};

struct InnerRange {
  Target target;
  Words ops;
  double largest;
};

// NOLINTBEGIN(modernize-use-designated-initializers)

// In the order of Target.
constexpr auto kTraits = std::to_array<TargetTraits>({
    {.name = "generic"},
    {.name = "cpu", .fuses_norms = true},
    {.name = "webgpu", .widening = Widening::weights, .fuses_norms = true, .has_bf16 = false},
    {.name = "cuda", .widening = Widening::weights, .fuses_norms = true},
    {.name = "tensorrt", .widening = Widening::operands},
    {.name = "plugin"},  // Planned as for any runtime, and then fitted as `session` would.
});

// Without a row, a target has every kernel that the schemas allow.
constexpr auto kKernels = std::to_array<Kernels>({
    {cpu, bf16, kBf16OnCpu, Support::fails},
    {webgpu, fp16, kFp16OnWebGpu, Support::falls_back},
    {webgpu, bf16, "", Support::falls_back},
    {cuda, fp16, kFp16OnCuda, Support::falls_back},
    {cuda, bf16, kBf16OnCuda, Support::falls_back},
    {tensorrt, fp16, kFp16OnTensorRt, Support::fails},
    {tensorrt, bf16, kBf16OnTensorRt, Support::fails},
});

constexpr auto kFaults = std::to_array<Fault>({
    // The CPU provider puts casts around an fp16 node for which it has only an fp32 kernel. That
    // fails where an attribute gives the result's type.
    {cpu, fp16,
     "Bernoulli BlackmanWindow EyeLike HammingWindow HannWindow MelWeightMatrix RandomNormal "
     "RandomNormalLike RandomUniform RandomUniformLike"},
    {cpu, fp16, "Attention", splits_heads_or_returns_scores},
    {cpu, fp16, "ScatterElements ScatterND", reduces},
    {cpu, fp16, "Transpose", moves_batch_for_product},
    {cpu, fp16, "Pow", squares_for_norm},
    {webgpu, fp16, "ThresholdedRelu"},
    {webgpu, fp16, "Resize", is_cubic},
    {webgpu, fp16, "ScatterND", reduces},
    {webgpu, fp16, "ConvTranspose", may_count_too_far},
    {cuda, bf16, "ScatterND", reduces},
});

// In fp16. The first row that matches holds.
constexpr auto kNarrowSums = std::to_array<NarrowSum>({
    {webgpu, "Gemm", {.step = 4, .vectorized = true}, "transB"},
    {webgpu,
     "Conv ConvTranspose CumSum Einsum Gemm MatMul com.microsoft::Attention "
     "com.microsoft::FusedConv com.microsoft::GroupQueryAttention "
     "com.microsoft::MatMulNBits com.microsoft::MultiHeadAttention",
     {}},
    {webgpu, "AveragePool GlobalAveragePool", {.lanes = 128}},
    {webgpu,
     "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceSum ReduceSumSquare",
     {.lanes = 64}},
    {webgpu, "Softmax", {.lanes = 64, .vectorized = true}},
    {cuda, "CumSum", {}},
    // It sums in fp32, but may store the sum in fp16 before it divides.
    {cuda, "ReduceMean", {.step = std::numeric_limits<int>::max()}},
    // The builder is free to choose a kernel that sums in the type of its inputs.
    {tensorrt, "Conv ConvTranspose Einsum Gemm MatMul", {.step = 16}},
});

// In fp16.
constexpr auto kFormulas = std::to_array<Formulas>({
    {webgpu, "Asinh Atanh Sinh Softplus", true},
    {webgpu, "Elu Erf Gelu Mish Tanh", false},
});

// In fp16, for kernels that compute an op as its formula is written.
constexpr auto kInnerRanges = std::to_array<InnerRange>({
    {generic, "Mish Softplus", 11},
    {generic, "Asinh", 255},
    {webgpu, "Asinh", 255},
});

// NOLINTEND(modernize-use-designated-initializers)

}  // namespace

TargetTraits traits_of(Target target) { return kTraits.at(static_cast<std::size_t>(target)); }

Target parse_target(std::string_view name, std::string_view argument) {
  const auto* found = std::ranges::find(kTraits, lowercase(trim(name)), &TargetTraits::name);
  if (found != kTraits.end()) return static_cast<Target>(found - kTraits.begin());
  std::string names;
  for (const TargetTraits& traits : kTraits)
    names += std::format("{}{}", names.empty() ? "" : ", ", traits.name);
  throw InputError(std::format(R"({} takes one of {}, but got "{}")", argument, names, name));
}

Support support_of(Target target, const Graph& graph, const Node& node, Dtype dtype) {
  for (const Fault& fault : kFaults) {
    if (fault.target == target && fault.dtype == dtype && is_any_of(node, fault.ops) &&
        (fault.when == nullptr || fault.when(graph, node))) {
      return Support::fails;
    }
  }
  for (const Kernels& kernels : kKernels) {
    if (kernels.target != target || kernels.dtype != dtype || is_any_of(node, kernels.ops) ||
        is_any_of(node, "Cast Constant Shape")) {
      continue;
    }
    const bool falls_back = kernels.of_others == Support::falls_back &&
                            support_of(cpu, graph, node, dtype) == Support::runs;
    return falls_back ? Support::falls_back : Support::fails;
  }
  return Support::runs;
}

std::optional<Summation> narrow_sum_of(Target target, const Node& node, Dtype dtype) {
  for (const NarrowSum& sum : kNarrowSums) {
    if (sum.target == target && dtype == fp16 && is_any_of(node, sum.ops) &&
        (sum.flag.empty() || number_of(node, sum.flag).value_or(0) != 0)) {
      return sum.summation;
    }
  }
  return std::nullopt;
}

bool rounds_each_step(Target target, const Node& node, Dtype dtype) {
  return dtype == fp16 && std::ranges::any_of(kFormulas, [&](const Formulas& row) {
           return row.target == target && is_any_of(node, row.ops);
         });
}

bool loses_digits(Target target, const Node& node, Dtype dtype) {
  return dtype == fp16 && std::ranges::any_of(kFormulas, [&](const Formulas& row) {
           return row.target == target && row.lose_digits && is_any_of(node, row.ops);
         });
}

double largest_input(Target target, const Node& node, Dtype dtype) {
  for (const InnerRange& range : kInnerRanges) {
    if (range.target == target && dtype == fp16 && is_any_of(node, range.ops)) return range.largest;
  }
  return std::numeric_limits<double>::infinity();
}

}  // namespace mezzo::onnx
