#pragma once

// An export with several models, such as optimum writes.

#include <filesystem>
#include <vector>

#include "mezzo/onnx.h"

namespace mezzo::onnx {

// Converts each .onnx file under `input` and copies the other files, if all convert. The
// options' `data` has a folder for each model, named as its file without ".onnx". Each model's
// report gets that name before its extension. Throws as `convert_file` does.
std::vector<Report> convert_folder(const std::filesystem::path& input,
                                   const std::filesystem::path& output,
                                   const ConvertOptions& options);

}  // namespace mezzo::onnx
