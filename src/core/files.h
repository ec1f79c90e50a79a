#pragma once

// Everything here throws std::filesystem::filesystem_error.

#include <filesystem>
#include <string>
#include <string_view>

namespace mezzo {

std::string read_file(const std::filesystem::path& path);

// A file that is written without a name. Until `commit` returns, `path` holds what it held before.
// A draft that is dropped leaves nothing behind, and neither does a process that is killed, except
// on a file system that has no nameless files.
class Draft {
 public:
  explicit Draft(std::filesystem::path path);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  void write(std::string_view bytes);

  // Waits for the disk, so that a power cut cannot lose both the old file and the new one.
  void sync();

  void commit();

 private:
  void open_beside_target();
  [[nodiscard]] std::string link_to_descriptor() const;
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::filesystem::path target_;
  std::filesystem::path draft_;  // Empty if `path` is a device or a pipe.
  bool named_ = false;           // Whether `draft_` exists.
  int descriptor_ = -1;
};

// Afterwards `path` holds all of `contents`, or what it held before.
void write_file_atomically(const std::filesystem::path& path, std::string_view contents);

}  // namespace mezzo
