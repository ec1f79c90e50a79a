#include "tune/data/npz.h"

#include <zip.h>

#include <algorithm>
#include <format>
#include <memory>
#include <string_view>
#include <utility>

#include "mezzo/error.h"
#include "tune/data/npy.h"

namespace mezzo::onnx {
namespace {

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;
using Entry = std::unique_ptr<zip_file_t, decltype(&zip_fclose)>;

constexpr std::string_view kSuffix = ".npy";

[[noreturn]] void fail(std::string_view cause) {
  throw InputError(
      std::format("cannot read the archive ({}); write it again with np.savez", cause));
}

Archive open_archive(const std::filesystem::path& path) {
  int code = 0;
  Archive archive(zip_open(path.string().c_str(), ZIP_RDONLY, &code), zip_discard);
  if (archive) return archive;
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  const std::string cause = zip_error_strerror(&error);
  zip_error_fini(&error);
  fail(cause);
}

// The buffer grows only as bytes arrive, because `count` is no more than the archive's claim.
std::string read_exactly(zip_file_t* entry, std::size_t count) {
  constexpr std::size_t kFirstStep = 1 << 16;
  std::string bytes;
  while (bytes.size() < count) {
    const std::size_t done = bytes.size();
    const std::size_t step = std::min(count - done, std::max(done, kFirstStep));
    // Growing in place would round the capacity up, to as much as twice the data.
    std::string larger(done + step, '\0');
    std::ranges::copy(bytes, larger.begin());
    bytes = std::move(larger);
    const zip_int64_t got = zip_fread(entry, bytes.data() + done, step);
    if (got < 0) fail(zip_file_strerror(entry));
    if (std::cmp_less(got, step)) fail("an entry is shorter than it claims");
  }
  return bytes;
}

Array read_entry(zip_t* archive, const zip_stat_t& stat) {
  if (stat.comp_method != ZIP_CM_STORE && stat.comp_method != ZIP_CM_DEFLATE) {
    fail("its compression is not numpy's");
  }
  const Entry entry(zip_fopen_index(archive, stat.index, 0), zip_fclose);
  if (!entry) fail(zip_strerror(archive));
  Array array =
      read_npy([&](std::size_t count) { return read_exactly(entry.get(), count); }, stat.size);
  // libzip compares the checksum when a read meets the end.
  char extra = 0;
  const zip_int64_t got = zip_fread(entry.get(), &extra, 1);
  if (got != 0)
    fail(got < 0 ? zip_file_strerror(entry.get()) : "an entry is longer than it claims");
  return array;
}

}  // namespace

std::map<std::string, Array> read_npz(const std::filesystem::path& path) {
  const Archive archive = open_archive(path);
  std::map<std::string, Array> arrays;
  const zip_int64_t count = zip_get_num_entries(archive.get(), 0);
  for (zip_int64_t index = 0; index < count; ++index) {
    zip_stat_t stat;
    if (zip_stat_index(archive.get(), index, 0, &stat) != 0) fail(zip_strerror(archive.get()));
    const std::string_view file = stat.name == nullptr ? "" : stat.name;
    if (file.ends_with('/')) continue;
    if (!file.ends_with(kSuffix)) fail(std::format(R"("{}" is not an .npy file)", file));
    const std::string name(file.substr(0, file.size() - kSuffix.size()));
    if (arrays.contains(name)) fail(std::format(R"("{}" is in it twice)", name));
    try {
      arrays.emplace(name, read_entry(archive.get(), stat));
    } catch (const InputError& error) {
      throw InputError(std::format(R"(entry "{}": {})", name, error.what()));
    }
  }
  return arrays;
}

}  // namespace mezzo::onnx
