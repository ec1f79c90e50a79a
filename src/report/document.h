#pragma once

#include <filesystem>
#include <string>

#include "mezzo/onnx_report.h"

namespace mezzo::onnx {

// Throws InputError unless the extension is .json, .html or .htm, in any case.
void require_report_extension(const std::filesystem::path& path);

// What Report::save writes to `path`.
std::string report_document(const Report& report, const std::filesystem::path& path);

}  // namespace mezzo::onnx
