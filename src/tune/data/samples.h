#pragma once

// What goes into a model and comes out of it, as plain data.

#include <cstdint>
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
};

// One array for a tensor, any number for a sequence.
using Arrays = std::vector<Array>;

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
