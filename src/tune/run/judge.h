#pragma once

// Runs a model and its conversions on the same samples, and compares them.

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "mezzo/onnx.h"
#include "tune/data/samples.h"
#include "tune/metrics/scoring.h"
#include "tune/run/observations.h"

namespace mezzo::onnx {

struct Verdict {
  Verification verification;
  Observations observations;  // None in a real provider.
  double excess = 0;          // The worst error as a multiple of its tolerance.
  double typical_excess = 0;  // The root mean square over the samples, where that is the worst.
  std::vector<std::pair<double, std::string>> sum_errors;  // Of the nodes that sum in 16 bits.
  std::vector<std::string> warnings;
};

using SampleSource = std::function<std::vector<Sample>(std::span<const Input>)>;

struct JudgeOptions {
  SampleSource samples;
  std::vector<Metric> metrics;
  std::optional<double> tolerance;
  Target target = Target::generic;  // Whose sums are emulated...
  std::string provider;             // ...unless this one runs the conversions.
  std::filesystem::path onnxruntime;
  std::function<void(const Progress&)> progress;
  std::int64_t most_runs = 2;
};

// All models must be normalized.
class Judge {
 public:
  // Runs the original.
  Judge(Model original, JudgeOptions options);

  // Throws InputError if the model lacks one of the original's outputs, or needs another input.
  Verdict judge(Model converted);

  // Emulates the sums of WebGPU, on the first few samples.
  NarrowSums try_narrow_sums(Model converted);

  [[nodiscard]] const Observations& reference() const { return reference_; }
  // Any model would pass on such samples.
  [[nodiscard]] bool has_nothing_to_compare() const;

  [[nodiscard]] std::int64_t runs() const { return progress_.run; }
  [[nodiscard]] std::optional<double> tolerance() const { return options_.tolerance; }

  // For the progress that is reported from now on.
  void set_best_error(double error) { progress_.best_error = error; }

 private:
  using Listener = std::function<void(std::size_t sample, Outputs outputs)>;

  Verdict compare(const std::function<Verdict(const Listener&)>& run);
  Verdict emulate_run(Model& model, const Graph& graph, Target target, std::size_t samples,
                      const Listener& listener);
  Verdict real_run(Model& model, const Graph& graph, const Listener& listener);
  void run_samples(std::size_t count, const std::function<Outputs(std::size_t)>& run,
                   const Listener& listener);

  JudgeOptions options_;
  std::optional<Scoring> scoring_;
  std::vector<Sample> samples_;
  std::vector<std::string> output_names_;
  std::vector<Outputs> expected_;
  Observations reference_;
  Progress progress_;
};

}  // namespace mezzo::onnx
