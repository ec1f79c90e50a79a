#include "deploy/bench.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <numeric>
#include <thread>

#include "onnx/graph/prepare.h"
#include "onnx/rewrite/provider_fallback.h"
#include "tune/cautions.h"
#include "tune/data/feeds.h"
#include "tune/describe.h"
#include "tune/metrics/distance.h"
#include "tune/run/providers.h"
#include "tune/run/runner.h"

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

Interface interface_of(Model model) {
  normalize(model);
  return Interface(index(model));
}

PluginCoverage coverage_of(Model model) {
  normalize(model);
  return plugin_coverage(index(model));
}

struct Subject : Interface {
  Subject(const Model& loaded, std::string_view wanted)
      : Interface(interface_of(loaded)), model(loaded), provider(short_provider_name(wanted)) {}

  // Returns warnings.
  std::vector<std::string> open(Runner& runner, int threads) const {
    return runner.open(model,
                       {.provider = provider, .threads = threads, .file = model.files.front()});
  }

  Model model;
  std::string provider;
};

double time(Runner& runner, std::size_t sample) {
  const auto start = Clock::now();
  runner.run(sample);
  return std::chrono::duration<double>(Clock::now() - start).count();
}

std::vector<Sample> samples_for(const Subject& original, const Subject& converted,
                                const BenchOptions& options) {
  std::vector<Sample> samples =
      options.data.empty() ? synthetic_samples(original.inputs, options.shapes, options.values)
                           : read_samples(options.data, original.inputs);
  require_same_interface(samples.front(), original.outputs, converted.inputs, converted.outputs,
                         converted.model.name);
  return samples;
}

// What loading the model and running each sample adds. The runtime plans its memory on the first
// run of a shape and takes it on the second.
std::optional<Memory> measure_memory(const Subject& subject, std::span<const Sample> samples,
                                     const BenchOptions& options) {
  return in_own_process([&] {
    Runner runner(load_runtime(options.onnxruntime), subject, samples);
    const std::int64_t before = memory_now().resident;
    subject.open(runner, options.threads);
    for (std::size_t i = 0; i <= samples.size(); ++i) runner.run(i);
    const Memory after = memory_now();
    return Memory{.resident = after.resident - before, .peak = after.peak - before};
  });
}

void measure_error(Runner& original, Runner& converted, Comparison& comparison) {
  bool any_numbers = false;
  for (std::size_t i = 0; i < comparison.samples; ++i) {
    const auto expected = original.results(i);
    const auto actual = converted.results(i);
    for (const auto& [name, arrays] : expected) {
      comparison.error = std::max(comparison.error, distance(arrays, actual.at(name)));
      any_numbers = any_numbers || has_numbers(arrays);
    }
  }
  if (!any_numbers) comparison.warnings.emplace_back(kNothingToCompare);
}

// The models take turns on the same samples, so that both meet the same machine.
std::array<std::vector<double>, 2> take_turns(std::array<Runner, 2>& runners, double seconds) {
  constexpr double kTurnSeconds = 0.25;
  constexpr auto kThreadsSpin = std::chrono::milliseconds(60);
  const double slower = std::max({time(runners[0], 0), time(runners[1], 0), 1e-6});
  const auto runs = static_cast<std::size_t>(std::min(kTurnSeconds, seconds) / slower) + 1;
  std::array<std::vector<double>, 2> times;
  for (double spent = 0; spent < 2 * seconds;) {
    for (std::size_t side = 0; side < 2; ++side) {
      std::this_thread::sleep_for(kThreadsSpin);
      const auto start = Clock::now();
      runners[side].run(0);
      for (std::size_t i = 0; i < runs; ++i) {
        times[side].push_back(time(runners[side], times[side].size()));
      }
      spent += std::chrono::duration<double>(Clock::now() - start + kThreadsSpin).count();
    }
  }
  return times;
}

double items_in(const Sample& sample, std::span<const Input> inputs) {
  for (const Input& input : inputs) {
    const auto feed = sample.find(input.name);
    if (feed == sample.end() || input.sequence || feed->second[0].shape.size() < 2) continue;
    return static_cast<double>(feed->second[0].shape[0]);
  }
  return 1;
}

Performance performance_of(const Subject& subject, std::span<const Sample> samples,
                           std::vector<double> times, std::optional<Memory> memory) {
  double items = 0;
  for (std::size_t i = 0; i < times.size(); ++i) {
    items += items_in(samples[i % samples.size()], subject.inputs);
  }
  std::ranges::sort(times);
  return {.model = subject.model.name,
          .file_size = static_cast<std::int64_t>(subject.model.size),
          .median_seconds = times[times.size() / 2],
          .slow_seconds = times[times.size() * 9 / 10],
          .items_per_second = items / std::accumulate(times.begin(), times.end(), 0.0),
          .memory = memory};
}

}  // namespace

Comparison bench(const fs::path& original, const fs::path& converted, const BenchOptions& options) {
  const std::array subjects = {Subject(load_model(original), options.provider),
                               Subject(load_model(converted), options.provider)};
  const std::vector<Sample> samples = samples_for(subjects[0], subjects[1], options);
  const std::array memory = {measure_memory(subjects[0], samples, options),
                             measure_memory(subjects[1], samples, options)};
  const Runtime& runtime = load_runtime(options.onnxruntime);
  Comparison comparison = {.runtime_version = runtime.base->GetVersionString(),
                           .provider = subjects[0].provider,
                           .samples = samples.size(),
                           .synthetic = options.data.empty()};
  for (const auto& [name, arrays] : samples.front()) {
    if (!arrays.empty()) comparison.shapes[name] = arrays.front().shape;
  }
  if (comparison.provider == "mezzo" && has_bf16(subjects[1].model))
    comparison.plugin = coverage_of(subjects[1].model);
  std::array runners = {Runner(runtime, subjects[0], samples),
                        Runner(runtime, subjects[1], samples)};
  for (std::size_t side = 0; side < 2; ++side) {
    std::ranges::move(subjects.at(side).open(runners.at(side), options.threads),
                      std::back_inserter(comparison.warnings));
  }
  measure_error(runners[0], runners[1], comparison);
  const auto times = take_turns(runners, options.seconds);
  comparison.original = performance_of(subjects[0], samples, times[0], memory[0]);
  comparison.converted = performance_of(subjects[1], samples, times[1], memory[1]);
  return comparison;
}

}  // namespace mezzo::onnx
