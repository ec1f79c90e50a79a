#include "cli/option_values.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <format>
#include <optional>
#include <utility>

#include "core/formats.h"
#include "core/text.h"
#include "mezzo/error.h"
#include "tune/metrics/scoring.h"

namespace mezzo::cli {
namespace {

[[noreturn]] void refuse(std::string_view option, std::string_view expected, std::string_view got) {
  throw InputError(std::format(R"({} takes {}, but got "{}")", option, expected, got));
}

template <class Number>
std::optional<Number> to_number(std::string_view text) {
  const std::string digits(trim(text));
  const char* end = digits.data() + digits.size();
  Number number{};
  const auto [stop, error] = std::from_chars(digits.data(), end, number);
  if (error != std::errc() || stop != end) return std::nullopt;
  return number;
}

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> parts;
  while (true) {
    const size_t end = text.find_first_of(separators);
    parts.push_back(text.substr(0, end));
    if (end == std::string_view::npos) return parts;
    text.remove_prefix(end + 1);
  }
}

// The name is empty if there is no "=".
std::pair<std::string, std::string_view> name_and_value(std::string_view text) {
  const size_t equals = text.rfind('=');
  if (equals == std::string_view::npos) return {};
  return {std::string(text.substr(0, equals)), text.substr(equals + 1)};
}

}  // namespace

Dtype parse_low_dtype(std::string_view text) {
  const std::optional<Dtype> dtype = find_dtype(text);
  if (!dtype) refuse("--dtype", "fp16 or bf16", text);
  if (*dtype == Dtype::fp32) {
    throw InputError(
        R"(--dtype takes fp16 or bf16; to turn a model into fp32, use "mezzo restore")");
  }
  return *dtype;
}

std::vector<onnx::Metric> parse_metrics(std::span<const std::string> texts) {
  std::vector<onnx::Metric> metrics(texts.size());
  std::ranges::transform(texts, metrics.begin(), onnx::parse_metric);
  return metrics;
}

double parse_tolerance(std::string_view text) {
  const auto tolerance = to_number<double>(text);
  if (!tolerance || !std::isfinite(*tolerance) || *tolerance < 0) {
    refuse("--tolerance", "a relative error of 0 or more, such as 1e-2 for 1%", text);
  }
  return *tolerance;
}

int parse_threads(std::string_view text) {
  const int threads = to_number<int>(text).value_or(0);
  if (threads >= 1 && threads <= 1024) return threads;
  refuse("--threads", "a whole number from 1 to 1024", text);
}

double parse_seconds(std::string_view option, std::string_view text) {
  const double seconds = to_number<double>(text).value_or(0);
  if (seconds > 0 && std::isfinite(seconds)) return seconds;
  refuse(option, "a positive number of seconds, such as 30", text);
}

std::vector<std::string> parse_low_io(std::span<const std::string> lists) {
  std::vector<std::string> globs;
  for (const std::string& list : lists) {
    for (const std::string_view glob : split(list, ",")) {
      if (trim(glob).empty()) refuse("--low-io", "comma-separated globs or no value", list);
      globs.emplace_back(trim(glob));
    }
  }
  return globs;
}

std::map<std::string, std::vector<std::int64_t>> parse_shapes(std::span<const std::string> texts) {
  std::map<std::string, std::vector<std::int64_t>> shapes;
  for (const std::string& text : texts) {
    const auto [name, sizes] = name_and_value(text);
    std::vector<std::int64_t> shape;
    for (const std::string_view digits : split(sizes, "xX,")) {
      const auto size = to_number<std::int64_t>(digits);
      if (name.empty() || !size || *size < 0) {
        refuse("--shape", "a name and sizes, such as input_ids=1x128", text);
      }
      shape.push_back(*size);
    }
    shapes[name] = std::move(shape);
  }
  return shapes;
}

std::map<std::string, double> parse_values(std::span<const std::string> texts) {
  std::map<std::string, double> values;
  for (const std::string& text : texts) {
    const auto [name, digits] = name_and_value(text);
    const auto value = to_number<double>(digits);
    if (name.empty() || !value) {
      refuse("--value", "a name and a number, such as attention_mask=1", text);
    }
    values[name] = *value;
  }
  return values;
}

}  // namespace mezzo::cli
