#pragma once

// numpy's .npy format, versions 1 to 3.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "tune/data/samples.h"

namespace mezzo::onnx {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Returns exactly the next `count` bytes, or throws.
using ReadNext = std::function<std::string(std::size_t count)>;

// Reads `size` bytes in all, and asks for the data only once the header agrees with `size`.
// Throws InputError, whose message leaves the naming of the file to the caller.
Array read_npy(const ReadNext& read, std::uint64_t size);

Array parse_npy(std::string_view contents);

}  // namespace mezzo::onnx
