#include "core/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <format>
#include <fstream>
#include <iterator>
#include <random>
#include <system_error>
#include <utility>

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

Draft::Draft(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  const fs::file_status status = fs::status(path_, error);
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC);  // A rename would replace a device.
  } else {
    // Writing through a link must not replace the link.
    target_ = fs::weakly_canonical(path_);
    draft_ = target_.parent_path() / std::format(".mezzo-{:08x}.tmp", std::random_device()());
    descriptor_ = open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  }
  if (descriptor_ < 0) fail();
  if (fs::is_regular_file(status)) fs::permissions(draft_, status.permissions(), error);
}

Draft::~Draft() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!draft_.empty()) unlink(draft_.c_str());
}

void Draft::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail();
    if (written > 0) bytes.remove_prefix(written);
  }
}

void Draft::sync() {
  if (!draft_.empty() && fsync(descriptor_) != 0) fail();
}

void Draft::commit() {
  if (close(std::exchange(descriptor_, -1)) != 0) fail();
  if (!draft_.empty() && rename(draft_.c_str(), target_.c_str()) != 0) fail();
  draft_.clear();
}

void Draft::fail() const {
  throw fs::filesystem_error("cannot write", path_, {errno, std::generic_category()});
}

void write_file_atomically(const fs::path& path, std::string_view contents) {
  Draft draft(path);
  draft.write(contents);
  draft.commit();
}

}  // namespace mezzo
