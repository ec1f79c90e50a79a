#include "report/printable.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <format>
#include <optional>
#include <utility>
#include <vector>

namespace mezzo::report {
namespace {

struct Character {
  std::uint32_t code = 0;
  size_t bytes = 1;
};

// The character that `text` starts with. Overlong forms and surrogates are not characters.
std::optional<Character> first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const auto bytes = static_cast<size_t>(std::countl_one(lead));
  if (bytes == 0) return Character{.code = lead};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return std::nullopt;
  std::uint32_t code = lead & (0x7fU >> bytes);
  for (const char c : text.substr(1, bytes - 1)) {
    const auto byte = static_cast<unsigned char>(c);
    if (std::countl_one(byte) != 1) return std::nullopt;
    code = (code << 6U) | (byte & 0x3fU);
  }
  constexpr std::array<std::uint32_t, 3> kSmallest = {0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  if (code < kSmallest.at(bytes - 2) || code > 0x10ffff || surrogate) return std::nullopt;
  return Character{.code = code, .bytes = bytes};
}

bool is_control(std::uint32_t code) {
  constexpr auto kControls = std::to_array<std::pair<std::uint32_t, std::uint32_t>>({
      {0x00, 0x1f},
      {0x7f, 0x9f},
      {0x061c, 0x061c},  // The rest break lines or change their direction.
      {0x200e, 0x200f},
      {0x2028, 0x202e},
      {0x2066, 0x2069},
  });
  if (code >= ' ' && code <= '~') return false;
  return std::ranges::any_of(
      kControls, [&](const auto& span) { return code >= span.first && code <= span.second; });
}

std::string spelled_out(std::uint32_t code) {
  if (code == '\n') return "\\n";
  if (code == '\r') return "\\r";
  if (code == '\t') return "\\t";
  return code < 0x80 ? std::format("\\x{:02x}", code) : std::format("\\u{:04x}", code);
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const auto character = first_character(text);
    if (!character) return false;
    text.remove_prefix(character->bytes);
  }
  return true;
}

std::string printable(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  while (!text.empty()) {
    const auto character = first_character(text);
    if (!character) {
      result += std::format("\\x{:02x}", static_cast<unsigned char>(text.front()));
    } else if (is_control(character->code)) {
      result += spelled_out(character->code);
    } else {
      result += text.substr(0, character->bytes);
    }
    text.remove_prefix(character ? character->bytes : 1);
  }
  return result;
}

std::string abridged(std::string_view text, size_t most) {
  std::string whole = printable(text);
  std::vector<size_t> starts;
  for (size_t i = 0; i < whole.size(); ++i) {
    if (std::countl_one(static_cast<unsigned char>(whole[i])) != 1) starts.push_back(i);
  }
  constexpr std::string_view kGap = "...";
  const size_t kept = std::max(most, kGap.size() + 1) - kGap.size();
  if (starts.size() <= kept + kGap.size()) return whole;
  // Names in a model tend to differ at their ends.
  const size_t head = kept / 3;
  const size_t tail = starts.size() - (kept - head);
  return whole.replace(starts[head], starts[tail] - starts[head], kGap);
}

}  // namespace mezzo::report
