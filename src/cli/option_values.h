#pragma once

// Reads the values of options. Each function throws InputError, which names the option.

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "mezzo/onnx.h"

namespace mezzo::cli {

Dtype parse_low_dtype(std::string_view text);
std::vector<onnx::Metric> parse_metrics(std::span<const std::string> texts);
double parse_tolerance(std::string_view text);
int parse_threads(std::string_view text);
double parse_seconds(std::string_view option, std::string_view text);

// Each list is comma-separated.
std::vector<std::string> parse_low_io(std::span<const std::string> lists);

// "NAME=1x128" or "NAME=1,128". A name may hold "=", and its last mention wins.
std::map<std::string, std::vector<std::int64_t>> parse_shapes(std::span<const std::string> texts);

// "NAME=1", likewise.
std::map<std::string, double> parse_values(std::span<const std::string> texts);

}  // namespace mezzo::cli
