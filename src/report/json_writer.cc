// Writes text directly, since a tree of 200,000 nodes costs many times what its text does.

#include <cmath>
#include <format>
#include <optional>
#include <vector>

#include "core/formats.h"
#include "core/policy_changes.h"
#include "report/figures.h"
#include "report/json.h"
#include "report/printable.h"

namespace mezzo::onnx {
namespace {

// Each field of the report and each element of a list starts a line, which suits grep and diff.
class Writer {
 public:
  std::string document(const Report& report) && {
    text_ =
        std::format("{{\n  \"format\": \"{}\",\n  \"version\": {}", kReportFormat, kReportVersion);
    std::apply([&](const auto&... field) { (write_field(",\n  ", report, field), ...); },
               kFields<Report>);
    text_ += "\n}\n";
    return std::move(text_);
  }

 private:
  void write(bool value) { text_ += value ? "true" : "false"; }
  void write(std::int64_t value) { text_ += std::to_string(value); }
  void write(Dtype dtype) { write_quoted(name_of(dtype)); }

  void write(const Policy& policy) { write(policy.changes()->toml); }

  void write(double value) {
    if (!std::isfinite(value)) {
      write_quoted(report::scientific(value));
      return;
    }
    const std::string number = std::format("{}", value);
    text_ += number;
    // Many readers take a number without a point for an integer.
    if (number.find_first_of(".e") == std::string::npos) text_ += ".0";
  }

  void write(const std::string& value) {
    if (report::is_utf8(value)) {
      write_quoted(value);
      return;
    }
    text_ += R"({"hex": ")";
    for (const char c : value) text_ += std::format("{:02x}", static_cast<unsigned char>(c));
    text_ += "\"}";
  }

  template <class T>
  void write(const std::optional<T>& value) {
    if (value) {
      write(*value);
    } else {
      text_ += "null";
    }
  }

  template <class T>
  void write(const std::vector<T>& values) {
    text_ += '[';
    for (const T& value : values) {
      text_ += &value == values.data() ? "\n    " : ",\n    ";
      write(value);
    }
    text_ += values.empty() ? "]" : "\n  ]";
  }

  template <HasFields T>
  void write(const T& value) {
    std::apply(
        [&](const auto& first, const auto&... rest) {
          write_field("{", value, first);
          (write_field(", ", value, rest), ...);
        },
        kFields<T>);
    text_ += '}';
  }

  void write_field(std::string_view before, const auto& owner, const auto& field) {
    text_.append(before).append("\"").append(field.first).append("\": ");
    write(owner.*field.second);
  }

  void write_quoted(std::string_view value) {
    text_ += '"';
    for (const char c : value) {
      if (static_cast<unsigned char>(c) < ' ') {
        text_ += std::format("\\u{:04x}", static_cast<unsigned char>(c));
        continue;
      }
      if (c == '"' || c == '\\') text_ += '\\';
      text_ += c;
    }
    text_ += '"';
  }

  std::string text_;
};

}  // namespace

std::string report_to_json(const Report& report) { return Writer().document(report); }

}  // namespace mezzo::onnx
