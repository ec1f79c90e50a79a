#include "kernels/step/jobs.h"

namespace mezzo::kernels {
namespace {

struct OnCpu {
  void operator()(std::span<const Update> jobs) const { apply_updates(jobs, *threads); }
  void operator()(std::span<const Unscaling> jobs) const { unscale_gradients(jobs, *threads); }

  template <class Job>
  void operator()(std::span<const Job> jobs) const {
    for (const Job& job : jobs) run_one(job);
  }

  void run_one(const Accumulation& job) const { accumulate_gradient(job, *threads); }
  void run_one(const Conversion& job) const { convert(job.from, job.to, *threads); }
  void run_one(const MasterCopy& job) const { copy_master(job, *threads); }
  static void run_one(const Clip& job) { job.run(); }
  static void run_one(const Backup& job) { job.run(0, job.pair.size, 1); }
  static void run_one(const Rollback& job) { job.run(); }

  const Threads* threads;
};

}  // namespace

void run(const Jobs& jobs, const Threads& threads) { std::visit(OnCpu{&threads}, jobs); }

}  // namespace mezzo::kernels
