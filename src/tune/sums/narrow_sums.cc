#include "tune/sums/narrow_sums.h"

#include <algorithm>
#include <array>

#include "onnx/io/elements.h"

namespace mezzo::onnx {
namespace {

struct Emulator {
  Words ops;
  void (*run)(const SumJob&);
};

// NOLINTBEGIN(modernize-use-designated-initializers)
constexpr auto kEmulators = std::to_array<Emulator>({
    {"MatMul", emulate_matmul},
    {"Gemm", emulate_gemm},
    {"Conv ConvTranspose", emulate_convolution},
    {"AveragePool", emulate_pool},
    {"GlobalAveragePool ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceSum "
     "ReduceSumSquare",
     emulate_reduction},
    {"Softmax", emulate_softmax},
    {"CumSum", emulate_running_sum},
    {"Asinh Atanh Elu Erf Gelu Mish Sinh Softplus Tanh", emulate_formula},
});
// NOLINTEND(modernize-use-designated-initializers)

const Emulator* find_emulator(const Node& node) {
  return std::ranges::find_if(kEmulators,
                              [&](const auto& row) { return is_any_of(node, row.ops); });
}

}  // namespace

bool can_emulate_sums(const Node& node) { return find_emulator(node) != kEmulators.end(); }

void emulate_sums(const SumJob& job) {
  const Operands& operands = job.operands;
  std::copy_n(operands.exact.data, count_of(operands.exact.shape), job.result);
  if (count_of(operands.exact.shape) > 0 && count_of(operands.first.shape) > 0)
    find_emulator(*job.node)->run(job);
}

}  // namespace mezzo::onnx
