#include "core/files.h"

#include <cerrno>
#include <format>
#include <fstream>
#include <iterator>
#include <random>
#include <system_error>

namespace mezzo {

namespace fs = std::filesystem;

std::string read_file(const fs::path& path) {
  if (fs::is_directory(path)) {
    throw fs::filesystem_error("cannot read", path, make_error_code(std::errc::is_a_directory));
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) throw fs::filesystem_error("cannot read", path, {errno, std::generic_category()});
  return {std::istreambuf_iterator<char>(file), {}};
}

void write_file_atomically(const fs::path& path, std::string_view contents) {
  // Writing through a link must not replace the link.
  const fs::path target = fs::weakly_canonical(path);
  fs::path draft = target;
  draft += std::format(".{:08x}.tmp", std::random_device()());
  std::ofstream file(draft, std::ios::binary);
  file << contents;
  file.close();
  std::error_code error;
  if (file) {
    fs::rename(draft, target, error);
  } else {
    error = {errno, std::generic_category()};
  }
  if (!error) return;
  std::error_code ignored;
  fs::remove(draft, ignored);
  throw fs::filesystem_error("cannot write", path, error);
}

}  // namespace mezzo
