#include "core/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <format>
#include <fstream>
#include <iterator>
#include <random>
#include <system_error>
#include <utility>

namespace mezzo {

namespace fs = std::filesystem;

namespace {

// Hugging Face's cache keeps each file once, under its hash, and links every revision to it. A
// repository has its blobs beside its snapshots, and those of all repositories are in blobs/XX/.
bool is_shared_blob(const fs::path& file) {
  const fs::path folder = file.parent_path();
  if (folder.filename() == "blobs") return fs::is_directory(folder.parent_path() / "snapshots");
  return folder.parent_path().filename() == "blobs" && folder.filename().native().size() == 2 &&
         file.filename().native().starts_with(folder.filename().native());
}

// Writing through a link leaves the link as it is, unless that would change a shared blob.
fs::path file_to_replace(const fs::path& path) {
  const fs::path whole = fs::absolute(path);
  fs::path file = fs::weakly_canonical(whole);
  if (is_shared_blob(file)) file = fs::weakly_canonical(whole.parent_path()) / whole.filename();
  if (!is_shared_blob(file)) return file;
  throw fs::filesystem_error("cannot write into Hugging Face's shared blobs at", path,
                             make_error_code(std::errc::operation_not_permitted));
}

// Signals to this thread wait until it is gone.
class SignalsHeld {
 public:
  SignalsHeld() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  SignalsHeld(const SignalsHeld&) = delete;
  SignalsHeld& operator=(const SignalsHeld&) = delete;
  ~SignalsHeld() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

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
    if (descriptor_ < 0) fail();
    return;
  }
  target_ = file_to_replace(path_);
  const bool replaces = fs::is_regular_file(fs::symlink_status(target_, error));
  if (replaces && faccessat(AT_FDCWD, target_.c_str(), W_OK, AT_EACCESS) != 0) fail();
  open_beside_target();
  if (replaces) fchmod(descriptor_, static_cast<mode_t>(status.permissions()));
}

Draft::~Draft() {
  if (descriptor_ >= 0) close(descriptor_);
  if (named_) unlink(draft_.c_str());
}

void Draft::open_beside_target() {
  draft_ = target_.parent_path() / std::format(".mezzo-{:08x}.tmp", std::random_device()());
  descriptor_ = open(target_.parent_path().c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666);
  if (descriptor_ >= 0 && access(link_to_descriptor().c_str(), F_OK) == 0) return;
  if (descriptor_ >= 0) close(descriptor_);
  descriptor_ = open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail();
  named_ = true;
}

std::string Draft::link_to_descriptor() const {
  return std::format("/proc/self/fd/{}", descriptor_);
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
  const SignalsHeld held;
  // A link cannot replace a file, so the draft has a name of its own for a moment.
  if (!draft_.empty() && !named_) {
    const std::string link = link_to_descriptor();
    if (linkat(AT_FDCWD, link.c_str(), AT_FDCWD, draft_.c_str(), AT_SYMLINK_FOLLOW) != 0) fail();
    named_ = true;
  }
  if (close(std::exchange(descriptor_, -1)) != 0) fail();
  if (named_ && rename(draft_.c_str(), target_.c_str()) != 0) fail();
  named_ = false;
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
