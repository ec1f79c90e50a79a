#pragma once

// From a bf16 model to a session with mezzo's own provider.

#include <filesystem>
#include <string>

#include "onnx/io/model.h"
#include "tune/run/runtime.h"

namespace mezzo::onnx {

// The session option that lists optimizers between semicolons, and one that it must list: that one
// breaks the graph, or crashes, where an fp32 MatMul reads the cast of a Transpose.
inline constexpr const char* kDisabledOptimizersKey = "optimization.disable_specified_optimizers";
inline constexpr const char* kUnsafeOptimizer = "MatmulTransposeFusion";

std::filesystem::path provider_library();

// Writes the model into `folder` as that version of the runtime can load it with the provider, and
// returns its path. The runtime maps the weights, and unmaps those that the provider has packed, so
// it never holds a second copy. The folder may be removed once the session exists.
std::filesystem::path stage(Model& model, const std::filesystem::path& folder,
                            const std::string& runtime_version);

Owned<OrtSession> open_with_plugin(const Runtime& runtime, Model& model,
                                   const OrtSessionOptions& options);

}  // namespace mezzo::onnx
