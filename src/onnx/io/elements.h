#pragma once

// ONNX's element types and shapes, without protobuf.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace mezzo::onnx {

namespace element {

// The numbers of TensorProto.DataType.
enum Type : std::uint8_t {
  kUndefined = 0,
  kFloat = 1,
  kUint8 = 2,
  kInt8 = 3,
  kUint16 = 4,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kString = 8,
  kBool = 9,
  kFloat16 = 10,
  kDouble = 11,
  kUint32 = 12,
  kUint64 = 13,
  kComplex64 = 14,
  kComplex128 = 15,
  kBfloat16 = 16,
  kFloat8E4M3FN = 17,
  kFloat8E4M3FNUZ = 18,
  kFloat8E5M2 = 19,
  kFloat8E5M2FNUZ = 20,
  kUint4 = 21,
  kInt4 = 22,
  kFloat4E2M1 = 23,
  kFloat8E8M0 = 24,
  kUint2 = 25,
  kInt2 = 26,
};

}  // namespace element

// As numpy spells it: "float32", "int64". For a number that names no type, "type 99".
std::string element_name(std::int32_t type);

// 0 for STRING, UNDEFINED and numbers that name no type.
std::size_t element_bits(std::int32_t type);

// Types narrower than a byte are packed. Throws InputError if the result would not fit in 63 bits.
std::size_t byte_size(std::int32_t type, std::int64_t count);

// FLOAT, DOUBLE, FLOAT16 and BFLOAT16.
bool is_floating(std::int32_t type);

// Signed or unsigned, of 8 to 64 bits, and BOOL.
bool is_integral(std::int32_t type);

// Throws InputError for a negative size, or a product that does not fit.
std::int64_t count_of(std::span<const std::int64_t> shape);

// "[2, 3]".
std::string shape_text(std::span<const std::int64_t> shape);

}  // namespace mezzo::onnx
