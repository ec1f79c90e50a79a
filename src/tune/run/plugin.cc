#include "tune/run/plugin.h"

#include <dlfcn.h>

#include "onnx/rewrite/provider_fallback.h"
#include "provider/contract.h"
#include "tune/run/providers.h"
#include "tune/run/running.h"

// NOLINTNEXTLINE(readability-identifier-naming): the provider's entry, which the runtime names.
extern "C" std::remove_pointer_t<CreateEpApiFactoriesFn> CreateEpFactories;

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;

void disable_unsafe_optimizer(const Runtime& runtime, OrtSessionOptions& options) {
  const OrtApi& api = *runtime.api;
  std::string list;
  int has_list = 0;
  runtime.check(api.HasSessionConfigEntry(&options, kDisabledOptimizersKey, &has_list));
  if (has_list != 0) {
    std::size_t size = 0;
    runtime.check(api.GetSessionConfigEntry(&options, kDisabledOptimizersKey, nullptr, &size));
    list.resize(size);
    runtime.check(api.GetSessionConfigEntry(&options, kDisabledOptimizersKey, list.data(), &size));
    list.back() = ';';  // In place of the terminator.
  }
  list += kUnsafeOptimizer;
  runtime.check(api.AddSessionConfigEntry(&options, kDisabledOptimizersKey, list.c_str()));
}

Owned<OrtSessionOptions> with_plugin(const Runtime& runtime, const OrtSessionOptions& options,
                                     bool and_cpu) {
  OrtSessionOptions* made = nullptr;
  runtime.check(runtime.api->CloneSessionOptions(&options, &made));
  Owned<OrtSessionOptions> copy(made, runtime.api->ReleaseSessionOptions);
  disable_unsafe_optimizer(runtime, *copy);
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

fs::path stage(Model& model, const fs::path& folder, const std::string& runtime_version) {
  fit_to_provider(model, {.computes = provider_computes,
                          .several_graphs = provider_support(runtime_version).several_graphs});
  for (Blob& blob : model.blobs) blob.external = true;
  fs::path path = folder / "model.onnx";
  ModelDraft(model, path).commit();
  return path;
}

Owned<OrtSession> open_with_plugin(const Runtime& runtime, Model& model,
                                   const OrtSessionOptions& options) {
  const TemporaryFolder folder;
  const fs::path staged = stage(model, folder.path(), runtime.base->GetVersionString());
  // Unless it is asked for the CPU provider, the runtime warns that it uses that too. It has no way
  // to tell whether the options ask for it already.
  try {
    return open_session(runtime, staged, *with_plugin(runtime, options, true));
  } catch (const InputError& error) {
    if (std::string_view(error.what()).find("already been registered") == std::string_view::npos)
      throw;
  }
  return open_session(runtime, staged, *with_plugin(runtime, options, false));
}

}  // namespace mezzo::onnx
