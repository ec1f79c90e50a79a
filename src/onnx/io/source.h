#pragma once

// Loading a model as a runtime does, which can be told where its external data is.

#include <filesystem>
#include <optional>
#include <string_view>

#include "onnx/io/model.h"

namespace mezzo::onnx {

struct ModelSource {
  std::filesystem::path path;
  std::optional<std::string_view> bytes;  // In place of a path. They must outlive the model.
  std::filesystem::path weights_folder;   // If empty, external data is beside the model's file.
};

// Throws as `load_model` does.
Model load_source(const ModelSource& source);

// Opens no external data, so the result is good only for a look at its nodes and types.
Model load_outline(const ModelSource& source);

}  // namespace mezzo::onnx
