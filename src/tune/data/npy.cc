#include "tune/data/npy.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <format>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "mezzo/error.h"
#include "onnx/io/elements.h"

namespace mezzo::onnx {
namespace {

constexpr std::size_t kLongestHeader = 1 << 16;
constexpr std::size_t kHighestRank = 64;  // numpy's own limit.

struct Header {
  std::string descr;
  bool fortran_order = false;
  std::vector<std::int64_t> shape;
};

// Reads the Python literal {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }.
class HeaderParser {
 public:
  explicit HeaderParser(std::string_view text) : rest_(text) {}

  Header parse() {
    Header header;
    std::set<std::string> keys;
    expect("{");
    while (!accept("}")) {
      const std::string key = quoted();
      expect(":");
      read_value(key, header);
      keys.insert(key);
      if (!next_is("}")) expect(",");
    }
    if (keys.size() != 3) fail("descr, fortran_order and shape");
    return header;
  }

 private:
  [[noreturn]] static void fail(std::string_view expected) {
    throw InputError(std::format("the .npy header is damaged: expected {}", expected));
  }

  void read_value(std::string_view key, Header& header) {
    if (key == "descr") {
      if (next_is("[")) {
        throw InputError("a structured array cannot be fed; save each field as its own array");
      }
      header.descr = quoted();
    } else if (key == "fortran_order") {
      header.fortran_order = accept("True");
      if (!header.fortran_order) expect("False");
    } else if (key == "shape") {
      header.shape = sizes();
    } else {
      fail("descr, fortran_order or shape");
    }
  }

  bool next_is(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    return rest_.starts_with(token);
  }

  bool accept(std::string_view token) {
    if (!next_is(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail(std::format(R"("{}")", token));
  }

  // Only printable ASCII, so that messages can quote it.
  std::string quoted() {
    if (!next_is("'") && !next_is("\"")) fail("a quoted word");
    const std::size_t end = rest_.find(rest_.front(), 1);
    if (end == std::string_view::npos) fail("a closing quote");
    std::string word(rest_.substr(1, end - 1));
    if (std::ranges::any_of(word, [](char c) { return c < ' ' || c > '~'; })) fail("plain text");
    rest_.remove_prefix(end + 1);
    return word;
  }

  std::vector<std::int64_t> sizes() {
    std::vector<std::int64_t> shape;
    expect("(");
    while (!accept(")")) {
      std::int64_t size = 0;
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
      if (error != std::errc() || size < 0) fail("a size");
      if (shape.size() == kHighestRank) fail(std::format("at most {} dimensions", kHighestRank));
      shape.push_back(size);
      rest_.remove_prefix(end - rest_.data());
      accept("L");  // Python 2's long integers.
      if (!next_is(")")) expect(",");
    }
    return shape;
  }

  std::string_view rest_;
};

struct Encoding {
  std::int32_t type = element::kUndefined;
  std::size_t item_size = 0;
  std::size_t word_size = 0;  // The unit that byte order applies to.
  bool big_endian = false;
};

// numpy has no bfloat16, and describes that of ml_dtypes as two opaque bytes.
constexpr auto kNumberTypes = std::to_array<std::pair<std::string_view, element::Type>>({
    {"b1", element::kBool},
    {"i1", element::kInt8},
    {"i2", element::kInt16},
    {"i4", element::kInt32},
    {"i8", element::kInt64},
    {"u1", element::kUint8},
    {"u2", element::kUint16},
    {"u4", element::kUint32},
    {"u8", element::kUint64},
    {"f2", element::kFloat16},
    {"f4", element::kFloat},
    {"f8", element::kDouble},
    {"c8", element::kComplex64},
    {"c16", element::kComplex128},
    {"V2", element::kBfloat16},
});

std::optional<Encoding> find_encoding(std::string_view code) {
  for (const auto& [known, type] : kNumberTypes) {
    if (code != known) continue;
    const std::size_t size = byte_size(type, 1);
    return Encoding{.type = type, .item_size = size, .word_size = code[0] == 'c' ? size / 2 : size};
  }
  if (!code.starts_with('U') && !code.starts_with('S')) return std::nullopt;
  std::uint32_t length = 0;
  const char* const last = code.data() + code.size();
  const auto [end, error] = std::from_chars(code.data() + 1, last, length);
  // With no bytes to a string, a tiny file could hold any number of them.
  if (error != std::errc() || end != last || length == 0) return std::nullopt;
  const std::size_t word_size = code[0] == 'U' ? 4 : 1;
  return Encoding{
      .type = element::kString, .item_size = length * word_size, .word_size = word_size};
}

Encoding encoding_of(std::string_view descr) {
  const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  if (code.starts_with('O')) {
    throw InputError(
        "an array of Python objects is a pickle, which is unsafe to read; save numbers with "
        "np.asarray(x, dtype=np.float32), text with np.asarray(x, dtype=str), and a list of "
        "arrays as the entries NAME/0, NAME/1, ...");
  }
  std::optional<Encoding> encoding = find_encoding(code);
  if (!encoding) {
    throw InputError(std::format(
        R"(cannot read the numpy type "{}"; save booleans, integers, floats of 16 to 64 bits, )"
        "complex numbers or strings",
        descr));
  }
  encoding->big_endian = descr.starts_with('>');
  return *encoding;
}

std::uint32_t little_endian(std::string_view bytes) {
  std::uint32_t value = 0;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    value |= std::uint32_t{static_cast<unsigned char>(bytes[i])} << (8 * i);
  }
  return value;
}

// Takes what it reads off `left`.
Header read_header(const ReadNext& read, std::uint64_t& left) {
  const auto take = [&](std::size_t count) {
    if (count > left) throw InputError("the .npy header is cut short");
    left -= count;
    return read(count);
  };
  if (take(kNpyMagic.size()) != kNpyMagic) throw InputError("not an array in numpy's .npy format");
  const std::uint32_t version = little_endian(take(2).substr(0, 1));
  if (version < 1 || version > 3) {
    throw InputError(std::format("expected .npy version 1, 2 or 3, got {}", version));
  }
  const std::uint32_t length = little_endian(take(version == 1 ? 2 : 4));
  if (length > kLongestHeader) {
    throw InputError(std::format("the .npy header is damaged: it claims {} bytes", length));
  }
  return HeaderParser(take(length)).parse();
}

void swap_bytes(std::string& data, std::size_t word_size) {
  for (std::size_t at = 0; at < data.size(); at += word_size) {
    std::reverse(data.data() + at, data.data() + at + word_size);
  }
}

std::string to_row_major(const std::string& data, const std::vector<std::int64_t>& shape,
                         std::size_t item_size) {
  std::vector<std::size_t> strides(shape.size(), item_size);
  for (std::size_t axis = 1; axis < shape.size(); ++axis) {
    strides[axis] = strides[axis - 1] * shape[axis - 1];
  }
  std::string result;
  result.reserve(data.size());
  std::vector<std::int64_t> index(shape.size());
  std::size_t from = 0;
  while (result.size() < data.size()) {
    result.append(data, from, item_size);
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      from += strides[axis];
      if (++index[axis] < shape[axis]) break;
      from -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
  }
  return result;
}

void append_utf8(std::string& text, std::uint32_t code) {
  if (code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
    throw InputError(std::format("a string holds U+{:X}, which is not a character", code));
  }
  constexpr std::array<std::uint32_t, 3> kLimits = {0x80, 0x800, 0x10000};
  constexpr std::array<std::uint32_t, 4> kLeads = {0, 0xC0, 0xE0, 0xF0};
  auto more = std::ranges::upper_bound(kLimits, code) - kLimits.begin();
  text += static_cast<char>(kLeads[more] | (code >> (6 * more)));
  while (more-- > 0) text += static_cast<char>(0x80 | ((code >> (6 * more)) & 0x3F));
}

// numpy pads strings to one length with zeros. Those of type S are taken to be UTF-8 already.
std::string decode_string(std::string_view item, std::size_t word_size) {
  std::string text;
  if (word_size == 1) {
    text = item;
  } else {
    for (std::size_t at = 0; at < item.size(); at += word_size) {
      append_utf8(text, little_endian(item.substr(at, word_size)));
    }
  }
  text.resize(text.find_last_not_of('\0') + 1);
  return text;
}

}  // namespace

Array read_npy(const ReadNext& read, std::uint64_t size) {
  const Header header = read_header(read, size);
  const Encoding encoding = encoding_of(header.descr);
  const std::int64_t count = count_of(header.shape);
  if (size % encoding.item_size != 0 || std::cmp_not_equal(size / encoding.item_size, count)) {
    throw InputError(std::format(R"(the header promises "{}" of shape {}, but {} bytes follow)",
                                 header.descr, shape_text(header.shape), size));
  }
  std::string data = read(size);
  if (encoding.big_endian) swap_bytes(data, encoding.word_size);
  if (header.fortran_order) data = to_row_major(data, header.shape, encoding.item_size);
  if (encoding.type == element::kBool) {
    for (char& byte : data) byte = static_cast<char>(byte != 0);
  }
  if (encoding.type != element::kString) {
    return {.type = encoding.type, .shape = header.shape, .bytes = std::move(data)};
  }
  Array array{.type = encoding.type, .shape = header.shape};
  for (std::size_t at = 0; at < data.size(); at += encoding.item_size) {
    const std::string_view item = std::string_view(data).substr(at, encoding.item_size);
    array.strings.push_back(decode_string(item, encoding.word_size));
  }
  return array;
}

Array parse_npy(std::string_view contents) {
  const auto read = [rest = contents](std::size_t count) mutable {
    std::string bytes(rest.substr(0, count));
    rest.remove_prefix(count);
    return bytes;
  };
  return read_npy(read, contents.size());
}

}  // namespace mezzo::onnx
