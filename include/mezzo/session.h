#pragma once

// Runs bf16 models in ONNX Runtime on the CPU. The program links ONNX Runtime itself.

#include <onnxruntime_cxx_api.h>

#include <filesystem>
#include <string>
#include <vector>

#include "mezzo/error.h"

namespace mezzo::onnx {

namespace detail {
OrtSession* create_session(const OrtApiBase& runtime, OrtEnv& environment,
                           const std::filesystem::path& model, const OrtSessionOptions& options,
                           std::vector<std::string>* warnings);
}  // namespace detail

// An ordinary session, in which mezzo's provider runs the bf16 nodes. Those that it lacks are
// restored to fp32. Throws InputError for a bad model or a runtime before 1.24, and
// std::filesystem::filesystem_error for a file that it cannot read or write.
inline Ort::Session session(Ort::Env& environment, const std::filesystem::path& model,
                            const Ort::SessionOptions& options = {},
                            std::vector<std::string>* warnings = nullptr) {
  return Ort::Session(
      detail::create_session(*OrtGetApiBase(), *environment, model, *options, warnings));
}

}  // namespace mezzo::onnx
