#pragma once

// Converts ONNX models to 16 bits and back, and measures what that does to their results.
//
// Every function throws InputError for a bad model, policy, option or feed, and
// std::filesystem::filesystem_error for a file that it cannot read or write. It has then written
// nothing. The output may be the input.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "mezzo/dtype.h"
#include "mezzo/error.h"
#include "mezzo/onnx_metric.h"
#include "mezzo/onnx_report.h"
#include "mezzo/policy.h"

namespace mezzo::onnx {

// Which kernels exist, and in which type they sum. `generic` has all that the ONNX schemas allow,
// the next three are ONNX Runtime's providers, `tensorrt` is NVIDIA's, and `plugin` is mezzo's own
// provider for bf16, loaded without `session`.
enum class Target : std::uint8_t { generic, cpu, webgpu, cuda, tensorrt, plugin };

// Sent after each sample of each run. To stop the work, throw.
struct Progress {
  std::int64_t run = 0;        // From 1.
  std::int64_t most_runs = 0;  // The work may end sooner.
  std::int64_t sample = 0;     // From 1.
  std::int64_t samples = 0;
  std::optional<double> best_error;  // In a search, that of the plan which it would now choose.
};

struct ConvertOptions {
  Dtype dtype = Dtype::fp16;
  Policy policy;
  Target target = Target::generic;
  std::vector<std::string> low_io;   // Globs of the inputs and outputs that get 16 bits...
  std::vector<std::string> keep_io;  // ...unless one of these matches too.
  // An .npz, a folder of them, or a folder of test_data_set_* folders. With it, tensors that are
  // seen to leave the format's range stay in fp32, and the result is verified.
  std::filesystem::path data;
  std::optional<double> tolerance;    // With `data`: search for a plan that meets it.
  std::filesystem::path report;       // A .json or .html to write; also if no plan is found.
  std::filesystem::path onnxruntime;  // Its shared library; by default the one that is installed.
  std::function<void(const Progress&)> progress;
  std::vector<Metric> metrics;  // With `data`. One with a tolerance starts a search too.
  std::string provider;  // With `data`: a real one, such as "webgpu", in place of the emulation.
  std::optional<double> time_limit;   // In seconds. The search starts no run that would end later.
  std::filesystem::path save_policy;  // Where to write Report::policy.
};

struct VerifyOptions {
  std::filesystem::path data;  // Without it the inputs are synthetic, and these two shape them:
  std::map<std::string, std::vector<std::int64_t>> shapes;  // By an input's or a dimension's name.
  std::map<std::string, double> values;                     // Fills an input.
  double tolerance = 1e-2;
  std::filesystem::path report;
  std::filesystem::path onnxruntime;
  std::function<void(const Progress&)> progress;
  std::vector<Metric> metrics;
  std::optional<Target> target;  // By default the one that the model was converted for.
  std::string provider;
};

// The search found no plan within the tolerance. The report is that of the closest one.
class ToleranceError : public std::runtime_error {
 public:
  ToleranceError(const std::string& message, Report report)
      : std::runtime_error(message), report_(std::make_shared<Report>(std::move(report))) {}
  [[nodiscard]] const Report& report() const { return *report_; }

 private:
  std::shared_ptr<const Report> report_;
};

Report convert_file(const std::filesystem::path& input, const std::filesystem::path& output,
                    const ConvertOptions& options = {});

// What convert_file would do, without writing a model.
Report plan(const std::filesystem::path& input, const ConvertOptions& options = {});

// Runs the converted model in the target's emulated arithmetic, or in a real provider, and compares
// it with the original on the CPU. See Report::passed.
Report verify(const std::filesystem::path& original, const std::filesystem::path& converted,
              const VerifyOptions& options = {});

// Turns every fp16 and bf16 tensor into fp32, inputs and outputs too, and drops the casts between
// those types. Returns warnings.
std::vector<std::string> restore_file(const std::filesystem::path& input,
                                      const std::filesystem::path& output);

}  // namespace mezzo::onnx
