#pragma once

// Writes .npy and .npz files byte by byte, so that a test can make them lie.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <filesystem>
#include <format>
#include <fstream>
#include <optional>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "mezzo/error.h"

#define EXPECT_REFUSED(statement, message) \
  EXPECT_THAT([&] { statement; },          \
              ::testing::ThrowsMessage<::mezzo::InputError>(::testing::HasSubstr(message)))

namespace mezzo::onnx {

template <typename T>
std::string raw(const std::vector<T>& values) {
  std::string bytes;
  for (const T& value : values) bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
  return bytes;
}

inline std::string npy_with_header(const std::string& header, const std::string& data) {
  return std::string("\x93NUMPY\1\0", 8) +
         raw<std::uint16_t>({static_cast<std::uint16_t>(header.size())}) + header + data;
}

inline std::string npy(std::string_view descr, std::string_view shape, const std::string& data,
                       std::string_view fortran = "False") {
  return npy_with_header(std::format("{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}  \n",
                                     descr, fortran, shape),
                         data);
}

struct ZipEntry {
  std::string name;
  std::string contents;
  std::optional<std::uint64_t> claimed_size;
};

inline std::uint32_t checksum(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const char c : bytes) {
    crc ^= static_cast<unsigned char>(c);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0xEDB88320);
  }
  return ~crc;
}

// Uncompressed, with the sizes in zip64 fields.
inline std::string zip(const std::vector<ZipEntry>& entries) {
  const auto u16 = [](std::size_t n) { return raw<std::uint64_t>({n}).substr(0, 2); };
  const auto u32 = [](std::size_t n) { return raw<std::uint64_t>({n}).substr(0, 4); };
  std::string files;
  std::string directory;
  for (const auto& [name, contents, claimed_size] : entries) {
    const std::string fields = u16(45) + std::string(8, '\0') + u32(checksum(contents)) +
                               std::string(8, '\xFF') + u16(name.size()) + u16(20);
    const std::string sizes =
        u16(1) + u16(16) +
        raw<std::uint64_t>({claimed_size.value_or(contents.size()), contents.size()});
    directory += std::format("PK\1\2{}{}{}{}{}{}", u16(45), fields, std::string(10, '\0'),
                             u32(files.size()), name, sizes);
    files += std::format("PK\3\4{}{}{}{}", fields, name, sizes, contents);
  }
  return files + directory + "PK\5\6" + u32(0) + u16(entries.size()) + u16(entries.size()) +
         u32(directory.size()) + u32(files.size()) + u16(0);
}

class FeedFiles : public ::testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  std::filesystem::path write(std::string_view name, std::string_view contents) {
    std::filesystem::path path = folder_ / name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path, std::ios::binary) << contents;
    return path;
  }

 private:
  std::filesystem::path folder_ = std::filesystem::temp_directory_path() /
                                  std::format("mezzo-feeds-{:08x}", std::random_device()());
};

}  // namespace mezzo::onnx
