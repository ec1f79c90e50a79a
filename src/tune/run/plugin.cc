#include "tune/run/plugin.h"

#include <dlfcn.h>

#include <cstring>

#include "onnx/rewrite/provider_fallback.h"
#include "provider/contract.h"
#include "tune/run/providers.h"
#include "tune/run/running.h"

// NOLINTNEXTLINE(readability-identifier-naming): the provider's entry, which the runtime names.
extern "C" std::remove_pointer_t<CreateEpApiFactoriesFn> CreateEpFactories;

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;

// The runtime takes a file from memory by its name, so this is one that no model of a user's has.
constexpr const char* kStagedWeights = "weights-staged-by-mezzo";

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// The runtime's own format, a FlatBuffer.
bool has_ort_format(const ModelSource& source) {
  const auto has_tag = [](std::string_view bytes) {
    return bytes.size() >= 8 && bytes.substr(4, 4) == "ORTM";
  };
  return source.bytes ? has_tag(*source.bytes) : has_tag(MappedFile(source.path).bytes());
}

void adjust_entries(const Runtime& runtime, OrtSessionOptions& options, const fs::path& staged) {
  const auto set = [&](const char* key, const std::string& value) {
    runtime.check(runtime.api->AddSessionConfigEntry(&options, key, value.c_str()));
  };
  const std::string disabled = config_entry(runtime, options, kDisabledOptimizersKey);
  set(kDisabledOptimizersKey, disabled + (disabled.empty() ? "" : ";") + kUnsafeOptimizer);
  if (!config_entry(runtime, options, kWeightsFolderKey).empty())
    set(kWeightsFolderKey, staged.parent_path());
}

Owned<OrtSessionOptions> with_plugin(const Runtime& runtime, const OrtSessionOptions& options,
                                     const fs::path& staged, bool and_cpu) {
  OrtSessionOptions* made = nullptr;
  runtime.check(runtime.api->CloneSessionOptions(&options, &made));
  Owned<OrtSessionOptions> copy(made, runtime.api->ReleaseSessionOptions);
  adjust_entries(runtime, *copy, staged);
  if (!add_device(runtime, *copy, kProviderName, provider_library()) ||
      (and_cpu && !add_device(runtime, *copy, "cpu"))) {
    throw std::runtime_error("ONNX Runtime finds no CPU on this machine");
  }
  return copy;
}

}  // namespace

fs::path provider_library() {
  Dl_info library{};
  dladdr(reinterpret_cast<const void*>(&CreateEpFactories), &library);
  return fs::absolute(library.dli_fname);
}

std::string config_entry(const Runtime& runtime, const OrtSessionOptions& options,
                         const char* key) {
  const OrtApi& api = *runtime.api;
  int has_entry = 0;
  runtime.check(api.HasSessionConfigEntry(&options, key, &has_entry));
  if (has_entry == 0) return {};
  std::size_t size = 0;
  runtime.check(api.GetSessionConfigEntry(&options, key, nullptr, &size));
  std::string value(size, '\0');
  runtime.check(api.GetSessionConfigEntry(&options, key, value.data(), &size));
  value.pop_back();  // The terminator.
  return value;
}

std::optional<Model> load_if_bf16(ModelSource source, const std::string& runtime_version) {
  if (has_ort_format(source) || !has_bf16(load_outline(source))) return std::nullopt;
  // Older runtimes heed the folder only for a model in memory.
  if (!source.bytes && strverscmp(runtime_version.c_str(), "1.28") < 0)
    source.weights_folder.clear();
  return load_source(source);
}

fs::path stage(Model& model, const fs::path& folder, const std::string& runtime_version) {
  fit_to_provider(model, {.computes = provider_computes,
                          .several_graphs = provider_support(runtime_version).several_graphs,
                          .has_weights_in_a_file = true});
  for (Blob& blob : model.blobs) blob.external = true;
  fs::path path = folder / "model.onnx";
  ModelDraft(model, path, folder / kStagedWeights).commit();
  return path;
}

void blame_options(std::string_view error) {
  if (!contains(error, kStagedWeights) || !contains(error, "not found from the table")) return;
  throw InputError(
      "a model with bf16 cannot take its external data from files in memory; write them to a "
      "folder beside the model, and leave that option out");
}

Owned<OrtSession> open_with_plugin(const Runtime& runtime, Model& model,
                                   const OrtSessionOptions& options) {
  const TemporaryFolder folder;
  const fs::path staged = stage(model, folder.path(), runtime.base->GetVersionString());
  // Unless it is asked for the CPU provider, the runtime warns that it uses that too. It has no way
  // to tell whether the options ask for it already.
  try {
    return open_session(runtime, staged, *with_plugin(runtime, options, staged, true));
  } catch (const InputError& error) {
    blame_options(error.what());
    if (!contains(error.what(), "already been registered")) throw;
  }
  return open_session(runtime, staged, *with_plugin(runtime, options, staged, false));
}

}  // namespace mezzo::onnx
