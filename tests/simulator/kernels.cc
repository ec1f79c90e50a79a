// Takes the place of libmezzo_cuda.so, by being loaded first: the same threads, run on the host.

#include <string>

#include "../kernels/cuda/on_host.h"
#include "device.h"
#include "kernels/cuda/step.h"

namespace mezzo::kernels::cuda {
namespace {

void launch_on_host(const char* name, const auto& work) {
  simulator::note_launch([&] { return std::string("mezzo::") + name + " 0"; });
  simulator::is_capturing() ? simulator::record(work) : work();
}

}  // namespace

void scan_gradients(std::span<const ScaledGradient> gradients, double* memory, void* /*stream*/) {
  double* const sums = memory + 1;
  size_t count = 0;
  for_each_batch(gradients, [&](const auto& batch) {
    launch_on_host("scan", [batch, to = sums + count] { scan_blocks(batch, to); });
    count += batch.blocks();
  });
  launch_on_host("add_up", [=] { *memory = std::accumulate(sums, sums + count, 0.0); });
}

void launch(const Jobs& jobs, void* /*stream*/) {
  // In the order of the alternatives of `Jobs`.
  constexpr std::array<const char*, std::variant_size_v<Jobs>> kNames = {
      "update", "unscale", "accumulate", "convert", "copy_masters", "clip", "back_up", "roll_back"};
  for_each_batch(jobs, [&](const auto& batch) {
    launch_on_host(kNames.at(jobs.index()), [batch] { run_blocks(batch); });
  });
}

}  // namespace mezzo::kernels::cuda
