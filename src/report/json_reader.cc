#include <charconv>
#include <format>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "core/formats.h"
#include "mezzo/error.h"
#include "report/json.h"

namespace mezzo::onnx {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kCure = "write one with --report REPORT.json";

std::optional<std::string> from_hex(std::string_view hex) {
  if (hex.size() % 2 != 0) return std::nullopt;
  std::string bytes;
  for (size_t i = 0; i < hex.size(); i += 2) {
    unsigned char byte = 0;
    const char* digits = &hex[i];
    if (std::from_chars(digits, digits + 2, byte, 16).ptr != digits + 2) return std::nullopt;
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

// Null if `json` is not an object or lacks the key.
const Json& member(const Json& json, const char* key) {
  static const Json missing;
  const auto found = json.find(key);
  return found == json.end() ? missing : *found;
}

bool is_text(const Json& json, std::string_view text) {
  return json.is_string() && json.get_ref<const std::string&>() == text;
}

class Reader {
 public:
  explicit Reader(std::string_view origin) : origin_(origin) {}

  template <HasFields T>
  void read(const Json& json, T& value) {
    require(json.is_object(), "an object");
    std::apply([&](const auto&... field) { (read_field(json, value, field), ...); }, kFields<T>);
  }

 private:
  void read(const Json& json, bool& value) const {
    require(json.is_boolean(), "true or false");
    value = json.get<bool>();
  }

  void read(const Json& json, std::int64_t& value) const {
    require(json.is_number_integer(), "an integer");
    value = json.get<std::int64_t>();
  }

  void read(const Json& json, double& value) const {
    if (is_text(json, "inf")) {
      value = std::numeric_limits<double>::infinity();
    } else if (is_text(json, "-inf")) {
      value = -std::numeric_limits<double>::infinity();
    } else if (is_text(json, "nan")) {
      value = std::numeric_limits<double>::quiet_NaN();
    } else {
      require(json.is_number(), "a number");
      value = json.get<double>();
    }
  }

  void read(const Json& json, std::string& value) const {
    if (json.is_string()) {
      value = json.get<std::string>();
      return;
    }
    const Json& hex = member(json, "hex");
    const auto bytes = hex.is_string() ? from_hex(hex.get<std::string>()) : std::nullopt;
    if (!bytes) refuse("a string");
    value = *bytes;
  }

  void read(const Json& json, Dtype& value) const {
    const auto dtype = json.is_string() ? find_dtype(json.get<std::string>()) : std::nullopt;
    if (!dtype) refuse(R"("fp32", "fp16" or "bf16")");
    value = *dtype;
  }

  void read(const Json& json, Policy& value) const {
    require(json.is_string(), "a string");
    value = Policy::parse(json.get_ref<const std::string&>());
  }

  template <class T>
  void read(const Json& json, std::optional<T>& value) {
    if (!json.is_null()) read(json, value.emplace());
  }

  template <class T>
  void read(const Json& json, std::vector<T>& values) {
    require(json.is_array(), "a list");
    values.resize(json.size());
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t outer = place_.size();
      place_.append("[").append(std::to_string(i)).append("]");
      read(json[i], values[i]);
      place_.resize(outer);
    }
  }

  void read_field(const Json& json, auto& owner, const auto& field) {
    const size_t outer = place_.size();
    place_.append(outer == 0 ? "" : ".").append(field.first);
    read(member(json, field.first), owner.*field.second);
    place_.resize(outer);
  }

  void require(bool condition, std::string_view expected) const {
    if (!condition) refuse(expected);
  }

  [[noreturn]] void refuse(std::string_view expected) const {
    throw InputError(std::format("{} is a damaged report: {} should be {}; {}", origin_, place_,
                                 expected, kCure));
  }

  std::string_view origin_;
  std::string place_;  // Of the value being read: "nodes[3].dtype".
};

void require_known_format(const Json& json, std::string_view origin) {
  if (!is_text(member(json, "format"), kReportFormat)) {
    throw InputError(std::format(R"({} is not a mezzo report: it lacks "format": "{}"; {})", origin,
                                 kReportFormat, kCure));
  }
  const Json& version = member(json, "version");
  if (!version.is_number_unsigned() || version.get<std::uint64_t>() == 0) {
    throw InputError(std::format("{} is a damaged report: version should be a positive integer; {}",
                                 origin, kCure));
  }
  if (std::cmp_greater(version.get<std::uint64_t>(), kReportVersion)) {
    throw InputError(
        std::format("{} is a report of version {}, and this mezzo reads up to version {}; "
                    "upgrade mezzo",
                    origin, version.get<std::uint64_t>(), kReportVersion));
  }
}

}  // namespace

Report report_from_json(std::string_view text, std::string_view origin) {
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (json.is_discarded()) {
    const std::string_view cause =
        text.starts_with('<') ? "it is HTML, which cannot be read back" : "it is not complete JSON";
    throw InputError(std::format("{} is not a mezzo report: {}; {}", origin, cause, kCure));
  }
  require_known_format(json, origin);
  Report report;
  Reader(origin).read(json, report);
  return report;
}

}  // namespace mezzo::onnx
