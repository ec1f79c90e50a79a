#pragma once

// Finds and replaces the tensors in a serialised model without parsing it, since protobuf would
// copy every weight and stops at 2 GB. See Note [Weights are not read].

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "onnx/io/blob.h"

namespace mezzo::onnx {

// How many graphs or function calls may lie inside one another.
inline constexpr int kDeepestNesting = 24;

class WireError : public std::runtime_error {
 public:
  enum class Kind : std::uint8_t { malformed, truncated, too_deep };
  explicit WireError(Kind kind) : std::runtime_error("bad protobuf"), kind(kind) {}
  Kind kind;
};

struct Field {
  std::uint64_t number = 0;
  std::string_view whole;
  std::optional<std::string_view> payload;  // Of a field that has a length.
  std::uint64_t integer = 0;                // Of a varint.
};

// Takes the first field off `message`. Throws WireError.
Field take_field(std::string_view& message);

// Bytes, with blobs that belong between them.
class Rope {
 public:
  void append(std::string_view bytes) { text_ += bytes; }
  void append(const Blob& blob);
  void append_field(std::uint64_t number, const Rope& payload);

  [[nodiscard]] std::size_t size() const { return text_.size() + blob_bytes_; }
  void read(const std::function<void(std::string_view)>& visit) const;
  [[nodiscard]] std::string flat() const;

 private:
  std::string text_;
  std::vector<std::pair<std::size_t, const Blob*>> blobs_;  // Each with its place in `text_`.
  std::size_t blob_bytes_ = 0;
};

// Returns what is to stand for a serialised TensorProto, or nothing to keep it.
using TensorEdit = std::function<std::optional<Rope>(std::string_view tensor, bool in_sparse)>;

// Throws WireError.
Rope edit_tensors(std::string_view model, const TensorEdit& edit);

}  // namespace mezzo::onnx
