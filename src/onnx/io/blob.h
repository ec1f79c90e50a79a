#pragma once

// Note [Weights are not read]
// A large tensor's bytes stay where they are, in the mapped file. Its TensorProto only points to a
// Blob, and a change of type is noted on the Blob and carried out piece by piece when it is read.
// So a model is cheap to copy, and no size of model needs more memory than its graph does.

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "mezzo/dtype.h"

namespace mezzo::onnx {

// A whole file, read-only. Throws std::filesystem::filesystem_error.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  [[nodiscard]] std::string_view bytes() const { return bytes_; }

  // Takes the pages of `part` out of the process's memory until they are read again.
  void release(std::string_view part) const;

 private:
  std::string_view bytes_;
};

struct Blob {
  std::string_view bytes;
  std::shared_ptr<const MappedFile> file;  // Null if the bytes are the caller's.
  bool external = false;                   // It was not in the model's own file.
  std::vector<Dtype> types;  // If it is converted: the type of `bytes`, then each one after that.
};

std::size_t size_of(const Blob& blob);

// Calls `visit` with consecutive pieces, converted. Each holds whole elements.
void read(const Blob& blob, const std::function<void(std::string_view)>& visit);

}  // namespace mezzo::onnx
