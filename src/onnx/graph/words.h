#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

namespace mezzo::onnx {

// Names between spaces. Planning asks hundreds of such lists about each node, so each has a Bloom
// filter, which answers most questions with one instruction.
class Words {
 public:
  consteval Words(const char* text) : text_(text) {  // NOLINT(google-explicit-constructor)
    for (std::size_t start = 0; start < text_.size();) {
      const std::size_t end = std::min(text_.find(' ', start), text_.size());
      bits_ |= bit_of(text_.substr(start, end - start));
      start = end + 1;
    }
  }

  // 0 for the empty word, which no list has.
  static constexpr std::uint64_t bit_of(std::string_view word) {
    unsigned hash = 0;
    for (const char c : word) hash = (hash * 31) + static_cast<unsigned char>(c);
    return word.empty() ? 0 : std::uint64_t{1} << (hash % 61);
  }

  [[nodiscard]] bool may_have(std::uint64_t bit) const { return (bits_ & bit) != 0; }

  [[nodiscard]] bool has(std::string_view word) const {
    for (std::size_t at = text_.find(word); at != std::string_view::npos;
         at = text_.find(word, at + 1)) {
      const std::size_t end = at + word.size();
      if ((at == 0 || text_[at - 1] == ' ') && (end == text_.size() || text_[end] == ' '))
        return true;
    }
    return false;
  }

 private:
  std::string_view text_;
  std::uint64_t bits_ = 0;
};

}  // namespace mezzo::onnx
