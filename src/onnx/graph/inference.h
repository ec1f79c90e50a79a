#pragma once

// ONNX's type and shape inference, which here leaves the model's declarations as they are.

#include <onnx/onnx_pb.h>

#include <absl/container/flat_hash_map.h>
#include <optional>
#include <string>
#include <string_view>

#include "onnx/io/model.h"

namespace mezzo::onnx {

// It is valid for as long as the model is.
struct Inference {
  using Types = absl::flat_hash_map<std::string_view, const proto::TypeProto*>;
  absl::flat_hash_map<const proto::GraphProto*, Types> types;
  std::optional<std::string> complaint;
};

enum class Rigour : std::uint8_t {
  strict,          // As in the full checker.
  without_shapes,  // Forgets the shapes that are declared, but for inputs; skips nodes that fail.
};

Inference infer(Model& model, Rigour rigour);

}  // namespace mezzo::onnx
