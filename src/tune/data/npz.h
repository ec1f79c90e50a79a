#pragma once

// The archives of np.savez and np.savez_compressed.

#include <filesystem>
#include <map>
#include <string>

#include "tune/data/samples.h"

namespace mezzo::onnx {

// By the names that np.load gives. Throws InputError, whose message leaves the naming of the file
// to the caller.
std::map<std::string, Array> read_npz(const std::filesystem::path& path);

}  // namespace mezzo::onnx
