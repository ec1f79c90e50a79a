#pragma once

// What goes into a model and comes out of it, as plain data.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "mezzo/onnx_metric.h"

namespace mezzo::onnx {

// By the input's name. An optional input that has no value is left out.
using Sample = std::map<std::string, Arrays>;

struct Dimension {
  std::optional<std::int64_t> size;
  std::string name;  // May be empty.
};

// A model's input. Those of fp16 and bf16 are given as FLOAT, in which they are emulated.
struct Input {
  std::string name;
  std::int32_t type = 0;  // Of the elements; 0 for a kind that mezzo cannot feed, such as a map.
  std::optional<std::vector<Dimension>> shape;  // In a sequence, that of each tensor.
  bool sequence = false;
  bool optional = false;     // Its type is optional.
  bool has_default = false;  // It is also an initializer.
};

}  // namespace mezzo::onnx
