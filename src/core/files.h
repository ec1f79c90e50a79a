#pragma once

// Both functions throw std::filesystem::filesystem_error.

#include <filesystem>
#include <string>
#include <string_view>

namespace mezzo {

std::string read_file(const std::filesystem::path& path);

// Afterwards `path` holds all of `contents`, or what it held before.
void write_file_atomically(const std::filesystem::path& path, std::string_view contents);

}  // namespace mezzo
