#include "onnx/io/wire.h"

#include <algorithm>
#include <array>

namespace mezzo::onnx {
namespace {

enum class Message : std::uint8_t { model, function, graph, node, attribute, sparse, tensor };

struct Link {
  Message parent;
  std::uint64_t field;
  Message child;
};

// The fields of onnx.proto that lead to a tensor.
// NOLINTBEGIN(modernize-use-designated-initializers)
constexpr auto kLinks = std::to_array<Link>({
    {Message::model, 7, Message::graph},
    {Message::model, 25, Message::function},
    {Message::function, 7, Message::node},
    {Message::function, 11, Message::attribute},
    {Message::graph, 1, Message::node},
    {Message::graph, 5, Message::tensor},
    {Message::graph, 15, Message::sparse},
    {Message::node, 5, Message::attribute},
    {Message::attribute, 5, Message::tensor},
    {Message::attribute, 6, Message::graph},
    {Message::attribute, 10, Message::tensor},
    {Message::attribute, 11, Message::graph},
    {Message::attribute, 22, Message::sparse},
    {Message::attribute, 23, Message::sparse},
    {Message::sparse, 1, Message::tensor},
    {Message::sparse, 2, Message::tensor},
});
// NOLINTEND(modernize-use-designated-initializers)

enum WireType : std::uint8_t { kVarint = 0, kEightBytes = 1, kLength = 2, kFourBytes = 5 };

std::string_view take(std::string_view& bytes, std::uint64_t count) {
  if (count > bytes.size()) throw WireError(WireError::Kind::truncated);
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

std::uint64_t take_varint(std::string_view& bytes) {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<std::uint8_t>(take(bytes, 1).front());
    value |= std::uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return value;
  }
  throw WireError(WireError::Kind::malformed);
}

void append_varint(std::string& bytes, std::uint64_t value) {
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  bytes += static_cast<char>(value);
}

// Returns nothing if no tensor in the message was replaced.
std::optional<Rope> edit_message(std::string_view bytes, Message kind, int depth,
                                 const TensorEdit& edit) {
  if (depth > kDeepestNesting + 1) throw WireError(WireError::Kind::too_deep);
  std::optional<Rope> result;
  std::string_view kept = bytes;
  while (!bytes.empty()) {
    const Field field = take_field(bytes);
    if (!field.payload) continue;
    const auto* link = std::ranges::find_if(kLinks, [&](const Link& link) {
      return link.parent == kind && link.field == field.number;
    });
    if (link == kLinks.end()) continue;
    const int inner_depth = depth + (link->child == Message::graph ? 1 : 0);
    const auto edited = link->child == Message::tensor
                            ? edit(*field.payload, kind == Message::sparse)
                            : edit_message(*field.payload, link->child, inner_depth, edit);
    if (!edited) continue;
    if (!result) result.emplace();
    result->append(kept.substr(0, kept.size() - bytes.size() - field.whole.size()));
    result->append_field(field.number, *edited);
    kept = bytes;
  }
  if (result) result->append(kept);
  return result;
}

}  // namespace

Field take_field(std::string_view& message) {
  const std::string_view start = message;
  const std::uint64_t tag = take_varint(message);
  Field field = {.number = tag >> 3};
  if (field.number == 0) throw WireError(WireError::Kind::malformed);
  switch (tag & 7) {
    case kVarint:
      field.integer = take_varint(message);
      break;
    case kLength:
      field.payload = take(message, take_varint(message));
      break;
    case kEightBytes:
      take(message, 8);
      break;
    case kFourBytes:
      take(message, 4);
      break;
    default:
      throw WireError(WireError::Kind::malformed);
  }
  field.whole = start.substr(0, start.size() - message.size());
  return field;
}

void Rope::append(const Blob& blob) {
  blobs_.emplace_back(text_.size(), &blob);
  blob_bytes_ += size_of(blob);
}

void Rope::append_field(std::uint64_t number, const Rope& payload) {
  append_varint(text_, (number << 3) | kLength);
  append_varint(text_, payload.size());
  for (const auto& [place, blob] : payload.blobs_) blobs_.emplace_back(text_.size() + place, blob);
  text_ += payload.text_;
  blob_bytes_ += payload.blob_bytes_;
}

void Rope::read(const std::function<void(std::string_view)>& visit) const {
  const std::string_view text = text_;
  std::size_t done = 0;
  for (const auto& [place, blob] : blobs_) {
    visit(text.substr(done, place - done));
    onnx::read(*blob, visit);
    done = place;
  }
  visit(text.substr(done));
}

std::string Rope::flat() const {
  std::string bytes;
  bytes.reserve(size());
  read([&](std::string_view piece) { bytes += piece; });
  return bytes;
}

Rope edit_tensors(std::string_view model, const TensorEdit& edit) {
  if (auto edited = edit_message(model, Message::model, 0, edit)) return std::move(*edited);
  Rope same;
  same.append(model);
  return same;
}

}  // namespace mezzo::onnx
