#pragma once

#include <string>

#include "mezzo/onnx_report.h"

namespace mezzo::onnx {

std::string report_to_html(const Report& report);

}  // namespace mezzo::onnx
