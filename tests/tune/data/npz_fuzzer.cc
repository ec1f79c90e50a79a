// A libFuzzer target for the .npy and .npz readers. It is not part of the build:
//
//   clang++ -std=c++20 -g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all
//     -Iinclude -Isrc tests/tune/data/npz_fuzzer.cc src/tune/data/{npy,npz}.cc
//     src/onnx/io/elements.cc -lzip
//   ./a.out -malloc_limit_mb=256 FOLDER_OF_NPY_AND_NPZ_FILES

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <string>
#include <string_view>
#include <utility>

#include "mezzo/error.h"
#include "onnx/io/elements.h"
#include "tune/data/npy.h"
#include "tune/data/npz.h"

namespace mezzo::onnx {
namespace {

void require_complete(const Array& array) {
  const std::int64_t count = count_of(array.shape);
  const bool complete = array.type == element::kString
                            ? std::cmp_equal(array.strings.size(), count)
                            : array.bytes.size() == byte_size(array.type, count);
  if (!complete) std::abort();
}

void read_either(std::string_view contents) {
  if (!contents.starts_with("PK")) {
    require_complete(parse_npy(contents));
    return;
  }
  static const int file = memfd_create("npz", 0);
  if (ftruncate(file, 0) != 0 || pwrite(file, contents.data(), contents.size(), 0) < 0)
    std::abort();
  for (const auto& [name, array] : read_npz("/proc/self/fd/" + std::to_string(file))) {
    require_complete(array);
  }
}

}  // namespace
}  // namespace mezzo::onnx

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  try {
    mezzo::onnx::read_either({data, size});
  } catch (const mezzo::InputError&) {
    return 0;
  }
  return 0;
}
