#include "onnx/io/blob.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>

#include "core/formats.h"
#include "kernels/convert.h"

namespace mezzo::onnx {
namespace {

// A piece and its converted copy fit a core's own cache.
constexpr std::size_t kPieceBytes = std::size_t{1} << 18;
constexpr std::size_t kReleaseBytes = std::size_t{1} << 23;

// Returns an errno, or 0.
int map(int descriptor, std::string_view& bytes) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return errno;
  if (!S_ISREG(status.st_mode)) return S_ISDIR(status.st_mode) ? EISDIR : ESPIPE;
  if (status.st_size == 0) return 0;
  const void* data = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (data == MAP_FAILED) return errno;
  bytes = {static_cast<const char*>(data), static_cast<std::size_t>(status.st_size)};
  return 0;
}

std::string_view converted(std::string_view piece, const std::vector<Dtype>& types,
                           std::string& buffer, std::string& spare) {
  for (std::size_t i = 1; i < types.size(); ++i) {
    const std::size_t count = piece.size() / mezzo::size_of(types[i - 1]);
    std::string& to = i % 2 == 1 ? buffer : spare;
    to.resize(count * mezzo::size_of(types[i]));
    kernels::convert({.data = piece.data(), .size = count, .dtype = types[i - 1]},
                     {.data = to.data(), .size = count, .dtype = types[i]}, {});
    piece = to;
  }
  return piece;
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  // Opening a pipe would otherwise wait for its writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  const int error = descriptor < 0 ? errno : map(descriptor, bytes_);
  if (descriptor >= 0) close(descriptor);
  if (error != 0) {
    throw std::filesystem::filesystem_error("cannot read", path, {error, std::generic_category()});
  }
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::release(std::string_view part) const {
  const std::size_t lead = (part.data() - bytes_.data()) % getpagesize();
  madvise(const_cast<char*>(part.data()) - lead, part.size() + lead, MADV_DONTNEED);
}

std::size_t size_of(const Blob& blob) {
  if (blob.types.empty()) return blob.bytes.size();
  return blob.bytes.size() / mezzo::size_of(blob.types.front()) * mezzo::size_of(blob.types.back());
}

void read(const Blob& blob, const std::function<void(std::string_view)>& visit) {
  std::string buffer;
  std::string spare;
  for (std::size_t start = 0; start < blob.bytes.size(); start += kReleaseBytes) {
    const std::string_view stretch = blob.bytes.substr(start, kReleaseBytes);
    for (std::size_t at = 0; at < stretch.size(); at += kPieceBytes) {
      visit(converted(stretch.substr(at, kPieceBytes), blob.types, buffer, spare));
    }
    if (blob.file && blob.bytes.size() >= kPieceBytes) blob.file->release(stretch);
  }
}

}  // namespace mezzo::onnx
