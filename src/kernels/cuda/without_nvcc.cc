// What a build without nvcc has in place of step.cu. The first use of a GPU reports it.

#include <stdexcept>

#include "kernels/cuda/step.h"

namespace mezzo::kernels::cuda {
namespace {

[[noreturn]] void refuse() { throw std::runtime_error("this mezzo was built without nvcc"); }

}  // namespace

void scan_gradients(std::span<const ScaledGradient> /*gradients*/, double* /*memory*/,
                    void* /*stream*/) {
  refuse();
}

void launch(const Jobs& /*jobs*/, void* /*stream*/) { refuse(); }

bool is_capturing(void* /*stream*/) { return false; }

}  // namespace mezzo::kernels::cuda
