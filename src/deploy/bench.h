#pragma once

// Two models side by side in ONNX Runtime on this machine, with all its optimisations.

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "deploy/memory.h"
#include "mezzo/onnx_report.h"

namespace mezzo::onnx {

struct BenchOptions {
  std::filesystem::path data;  // As in VerifyOptions, like the next three.
  std::map<std::string, std::vector<std::int64_t>> shapes;
  std::map<std::string, double> values;
  std::filesystem::path onnxruntime;
  std::string provider = "mezzo";  // Which leaves a model without bf16 to the CPU provider.
  int threads = 0;                 // The runtime's default.
  double seconds = 3;
};

struct Performance {
  std::string model;
  std::int64_t file_size = 0;
  double median_seconds = 0;
  double slow_seconds = 0;      // The 90th percentile.
  double items_per_second = 0;  // An item is a row of the first input that has two dimensions.
  std::optional<Memory> memory;
};

struct Comparison {
  Performance original;
  Performance converted;
  double error = 0;                      // The relative L2 distance of the real results.
  std::optional<PluginCoverage> plugin;  // If the converted model runs in it.
  std::string runtime_version;
  std::string provider;
  std::size_t samples = 0;
  std::map<std::string, std::vector<std::int64_t>> shapes;  // Of the first sample.
  bool synthetic = false;
  std::vector<std::string> warnings;
};

// Forks, so the caller must have no other threads. Throws as `verify` does.
Comparison bench(const std::filesystem::path& original, const std::filesystem::path& converted,
                 const BenchOptions& options);

}  // namespace mezzo::onnx
