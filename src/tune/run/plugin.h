#pragma once

// From a bf16 model to a session with mezzo's own provider.

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "onnx/io/source.h"
#include "tune/run/runtime.h"

namespace mezzo::onnx {

// The session option that lists optimizers between semicolons, and one that it must list: that one
// breaks the graph, or crashes, where an fp32 MatMul reads the cast of a Transpose.
inline constexpr const char* kDisabledOptimizersKey = "optimization.disable_specified_optimizers";
inline constexpr const char* kUnsafeOptimizer = "MatmulTransposeFusion";

// The session option that names a folder of external data. A staged model needs it to name its own.
inline constexpr const char* kWeightsFolderKey =
    "session.model_external_initializers_file_folder_path";

std::filesystem::path provider_library();

// Empty if the option is not set.
std::string config_entry(const Runtime& runtime, const OrtSessionOptions& options, const char* key);

// Empty if the model has no bf16, and so goes to the runtime as it is. The source's folder is the
// value of kWeightsFolderKey, and counts only where that version of the runtime would heed it.
std::optional<Model> load_if_bf16(ModelSource source, const std::string& runtime_version);

// Writes the model into `folder` as that version of the runtime can load it with the provider, and
// returns its path. The runtime maps the weights, and unmaps those that the provider has packed, so
// it never holds a second copy. The folder may be removed once the session exists.
std::filesystem::path stage(Model& model, const std::filesystem::path& folder,
                            const std::string& runtime_version);

// Throws InputError if the runtime's error about a staged model is due to an option that cannot
// apply to it.
void blame_options(std::string_view error);

Owned<OrtSession> open_with_plugin(const Runtime& runtime, Model& model,
                                   const OrtSessionOptions& options);

}  // namespace mezzo::onnx
