#include "report/figures.h"

#include <array>
#include <charconv>
#include <cmath>
#include <format>

namespace mezzo::report {
namespace {

// Turns "1e-02" into "1e-2", and "1e+00" into "1e0".
std::string with_short_exponent(const std::string& number) {
  const size_t e = number.find('e');
  if (e == std::string::npos) return number;
  return std::format("{}e{}", number.substr(0, e), std::stoi(number.substr(e + 1)));
}

}  // namespace

std::string grouped(std::int64_t number) {
  std::string text = std::to_string(number);
  const size_t sign = number < 0 ? 1 : 0;
  for (size_t end = text.size(); end > sign + 3; end -= 3) text.insert(end - 3, ",");
  return text;
}

std::string counted(std::int64_t number, std::string_view noun) {
  return std::format("{} {}{}", grouped(number), noun, number == 1 ? "" : "s");
}

std::string byte_size(std::int64_t bytes) {
  if (bytes < 1000) return std::format("{} B", bytes);
  constexpr std::array<std::string_view, 4> kUnits = {"kB", "MB", "GB", "TB"};
  double size = static_cast<double>(bytes) / 1000;
  size_t unit = 0;
  for (; size >= 999.95 && unit + 1 < kUnits.size(); ++unit) size /= 1000;
  return std::format("{:.1f} {}", size, kUnits.at(unit));
}

std::string percent(double share) {
  if (share == 0) return "0%";
  if (share == 1) return "100%";
  if (share > 0 && share < 0.0005) return "<0.1%";
  if (share >= 0.9995 && share < 1) return ">99.9%";
  return std::format("{:.1f}%", 100 * share);
}

std::string percent(std::int64_t part, std::int64_t whole) {
  return percent(whole == 0 ? 0 : static_cast<double>(part) / static_cast<double>(whole));
}

std::string scientific(double number, int digits) {
  if (number == 0) return "0";
  if (std::isnan(number)) return "nan";
  return with_short_exponent(std::format("{:.{}e}", number, digits - 1));
}

std::string shortest_scientific(double number) {
  if (number == 0 || std::isnan(number)) return scientific(number);
  std::array<char, 32> text{};
  const auto written =
      std::to_chars(text.data(), text.data() + text.size(), number, std::chars_format::scientific);
  return with_short_exponent({text.data(), written.ptr});
}

}  // namespace mezzo::report
