#pragma once

// ONNX Runtime's execution providers, by the short names that users give them.

#include <filesystem>
#include <string>
#include <string_view>

#include "tune/run/runtime.h"

namespace mezzo::onnx {

// "WebGpuExecutionProvider" is "webgpu".
std::string short_provider_name(std::string_view name);

// Adds the first device of that provider, after registering `library` if it has none yet. Returns
// false if it still has none. The runtime must have kProviderApiVersion.
bool add_device(const Runtime& runtime, OrtSessionOptions& options, std::string_view provider,
                const std::filesystem::path& library = {});

// Any provider but mezzo's own: one that is built into the runtime, or a plugin from the Python
// package onnxruntime-ep-NAME. Throws InputError, with the cure, if it is missing.
void add_provider(const Runtime& runtime, OrtSessionOptions& options, const std::string& provider);

}  // namespace mezzo::onnx
