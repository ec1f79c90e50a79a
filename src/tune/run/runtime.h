#pragma once

// ONNX Runtime, loaded when it is first needed so that the user's own build is the one used.

#include <onnxruntime_c_api.h>

#include <filesystem>
#include <memory>
#include <vector>

namespace mezzo::onnx {

// That of ONNX Runtime 1.17.
inline constexpr std::uint32_t kRuntimeApiVersion = 17;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

struct Runtime {
  const OrtApi* api = nullptr;
  OrtEnv* environment = nullptr;
  const OrtApiBase* base = nullptr;

  // Throws InputError with the status's message, and frees the status.
  void check(OrtStatus* status) const;
};

// Without `library`: that of the Python package beside mezzo's, or else the system's. Throws
// InputError. A runtime stays loaded for good.
const Runtime& load_runtime(const std::filesystem::path& library);

// Where Python packages may lie: beside the runtime's, and beside mezzo's.
std::vector<std::filesystem::path> package_folders(const Runtime& runtime);

}  // namespace mezzo::onnx
