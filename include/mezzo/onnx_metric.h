#pragma once

// How to measure a converted model's distance from its original. docs/verification.md defines the
// metrics.

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace mezzo::onnx {

// Dense, in row-major order and little-endian, laid out as TensorProto.raw_data is.
struct Array {
  std::int32_t type = 0;  // A TensorProto.DataType.
  std::vector<std::int64_t> shape;
  std::string bytes;
  std::vector<std::string> strings;  // In place of `bytes`, if the type is STRING.

  // Throws InputError unless it holds floats, integers or booleans of 8 bits or more.
  [[nodiscard]] std::vector<double> numbers() const;
};

// One array for a tensor, any number for a sequence.
using Arrays = std::vector<Array>;

// A model's results for one sample, by name. Those of fp16 and bf16 are given as FLOAT.
using Outputs = std::map<std::string, Arrays>;

struct Metric {
  std::string name;                 // "l2", "channel", "cosine", "top1", "kl" or "spectral".
  std::string outputs;              // A name or a glob; if empty, all that no other metric names.
  std::optional<double> tolerance;  // In place of the general one.
  // Your own, for which `name` is only a label. It sees those outputs, and returns their error.
  std::function<double(const Outputs& expected, const Outputs& actual)> function;
};

}  // namespace mezzo::onnx
