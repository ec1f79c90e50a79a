#pragma once

// What a conversion decided and what a verification measured, as plain data.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "mezzo/dtype.h"
#include "mezzo/policy.h"

namespace mezzo::onnx {

// A node with floating inputs or outputs.
struct NodeReport {
  std::string name;   // Its own, or else that of its first output.
  std::string op;     // "MatMul", or with its domain, "com.microsoft::Gelu".
  std::string graph;  // Empty in the main graph; else a path such as "loop/body".
  Dtype dtype = Dtype::fp32;
  std::string reason;  // A clause that can follow "because".
};

// Magnitudes of a tensor's finite, nonzero fp32 values. All are 0 if it has none.
struct Range {
  double smallest = 0;
  double typical = 0;  // The root mean square.
  double largest = 0;
};

struct TensorReport {
  std::string name;
  std::string graph;
  std::string node;  // The one that writes it, in the original if that has the tensor too.
  Dtype dtype = Dtype::fp32;
  bool weight = false;
  std::optional<Range> range;   // Known for weights, and for the rest once the model has run.
  std::optional<double> error;  // Its estimated distance from fp32, if the model has run.
  // Of all the growth in squared error from a node's inputs to its outputs, this tensor's share.
  // Growth at a node that no rule could change counts for the last one before it that a rule could.
  double error_share = 0;
};

// What mezzo's provider makes of a model with bf16.
struct PluginCoverage {
  std::optional<double> arithmetic;    // The share that it runs, counted as `low_arithmetic` is.
  std::vector<std::string> fallbacks;  // The floating-point ops that it leaves to the CPU provider.
};

struct Conversion {
  Dtype dtype = Dtype::fp16;
  std::string target;
  std::int64_t weight_bytes = 0;      // Of the floating weights in the result.
  std::int64_t low_weight_bytes = 0;  // Of those that have 16 bits.
  // The share of the multiplications in products and convolutions that have 16 bits, if there are
  // any. Without data, sizes that the model leaves open are guessed.
  std::optional<double> low_arithmetic;
  std::int64_t casts = 0;  // Added.
  std::int64_t bytes_before = 0;
  std::int64_t bytes_after = 0;
  std::int64_t runs = 0;  // How often the model was run over the data.
  // With data: the nodes that it took out of 16 bits, as a policy's [nodes] names them.
  std::optional<std::vector<std::string>> moved;
  std::optional<PluginCoverage> plugin;  // In bf16, for the generic and the plugin target.
};

// One output by one metric. An error is infinite if NaNs, infinities or shapes differ.
struct OutputError {
  std::string name;
  double error = 0;  // The worst over the samples.
  std::optional<std::string> metric;
  std::optional<double> tolerance;
};

// What would happen on a target that sums in fp16, as WebGPU does.
struct NarrowSums {
  double error = 0;
  std::vector<std::string> nodes;  // Those whose sums would fail, the worst first.
};

struct Verification {
  std::int64_t samples = 0;
  bool synthetic = false;           // mezzo made the inputs up.
  double error = 0;                 // That of the output which is worst for its tolerance...
  std::optional<double> tolerance;  // ...and that tolerance.
  std::vector<OutputError> outputs;
  std::optional<std::string> first_overflow;  // A node, or an input that does not fit its type.
  std::vector<std::string> branches_not_run;  // As in NodeReport::graph.
  std::optional<std::string> target;          // The one that was emulated...
  std::optional<std::string> provider;        // ...or the real one that ran the model.
  std::optional<std::string> no_kernel;       // A node that the target cannot run in 16 bits.
  std::optional<NarrowSums> narrow_sums;      // From `verify` for the generic target, in fp16.
};

struct Report {
  std::string model;  // The file's name, or the graph's.
  std::optional<Conversion> conversion;
  std::optional<Verification> verification;
  std::vector<NodeReport> nodes;      // In running order.
  std::vector<TensorReport> tensors;  // Likewise.
  std::vector<std::string> warnings;
  std::optional<Policy> policy;  // Of a conversion: gives the same model again, with no data.

  // False if a verification exceeded its tolerance.
  [[nodiscard]] bool passed() const;

  // A few lines for a terminal, without the warnings.
  [[nodiscard]] std::string summary() const;

  // Writes JSON or one self-contained HTML page, as the extension says, atomically.
  void save(const std::filesystem::path& path) const;

  // Reads the JSON that any release has saved.
  static Report load(const std::filesystem::path& path);
};

}  // namespace mezzo::onnx
