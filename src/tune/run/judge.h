#pragma once

// Runs a model and its conversions on the same samples, and compares them.

#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "mezzo/onnx.h"
#include "onnx/graph/graph.h"
#include "tune/data/samples.h"
#include "tune/run/probe.h"

namespace mezzo::onnx {

// A tensor is the same quantity in two models if it has the same name, and as many namesakes.
class Observations {
 public:
  void add(const Value& value, Observation observation) {
    all_.emplace(std::pair(value.name, value.namesakes), std::move(observation));
  }

  // Null if it has no probe, or never ran.
  [[nodiscard]] const Observation* find(const Value& value) const {
    const auto found = all_.find({value.name, value.namesakes});
    return found == all_.end() ? nullptr : &found->second;
  }

 private:
  std::map<std::pair<std::string, int>, Observation> all_;
};

struct Verdict {
  Verification verification;
  Observations observations;
  double typical_error = 0;  // The root mean square over the samples, where `error` is the worst.
};

using SampleSource = std::function<std::vector<Sample>(std::span<const Input>)>;

struct JudgeOptions {
  SampleSource samples;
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

  [[nodiscard]] const Observations& reference() const { return reference_; }
  // Any model would pass on such samples.
  [[nodiscard]] bool has_nothing_to_compare() const;

  [[nodiscard]] std::int64_t runs() const { return runs_; }

 private:
  using Outputs = std::map<std::string, Arrays>;
  using Listener = std::function<void(std::size_t sample, Outputs outputs)>;

  Verdict run(Model& model, const Graph& graph, const Listener& listener);

  JudgeOptions options_;
  std::vector<Sample> samples_;
  std::vector<std::string> output_names_;
  std::vector<Outputs> expected_;
  Observations reference_;
  std::int64_t runs_ = 0;
};

}  // namespace mezzo::onnx
