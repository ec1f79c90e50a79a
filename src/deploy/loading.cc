#include "deploy/loading.h"

#include <dlfcn.h>

#include <mutex>
#include <span>

#define ORT_API_MANUAL_INIT  // This library does not link the runtime.
#include "mezzo/session.h"
#include "onnx/rewrite/provider_fallback.h"
#include "provider/contract.h"
#include "tune/run/running.h"

// NOLINTNEXTLINE(readability-identifier-naming): the provider's entry, which the runtime names.
extern "C" std::remove_pointer_t<CreateEpApiFactoriesFn> CreateEpFactories;

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;

const OrtEpDevice* find_device(const Runtime& runtime, std::string_view provider) {
  const OrtEpDevice* const* devices = nullptr;
  std::size_t count = 0;
  runtime.check(runtime.api->GetEpDevices(runtime.environment, &devices, &count));
  for (const OrtEpDevice* device : std::span(devices, count)) {
    if (runtime.api->EpDevice_EpName(device) == provider) return device;
  }
  return nullptr;
}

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

Owned<OrtSessionOptions> with_providers(Runtime runtime, const OrtSessionOptions& options,
                                        std::initializer_list<const char*> providers) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  runtime.api = runtime.base->GetApi(kProviderApiVersion);
  const OrtApi& api = *runtime.api;
  if (find_device(runtime, kProviderName) == nullptr) {
    runtime.check(api.RegisterExecutionProviderLibrary(runtime.environment, kProviderName,
                                                       provider_library().c_str()));
  }
  OrtSessionOptions* made = nullptr;
  runtime.check(api.CloneSessionOptions(&options, &made));
  Owned<OrtSessionOptions> copy(made, api.ReleaseSessionOptions);
  disable_unsafe_optimizer(runtime, *copy);
  for (const char* provider : providers) {
    const OrtEpDevice* device = find_device(runtime, provider);
    if (device == nullptr) throw std::runtime_error("ONNX Runtime finds no CPU on this machine");
    runtime.check(api.SessionOptionsAppendExecutionProvider_V2(made, runtime.environment, &device,
                                                               1, nullptr, nullptr, 0));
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

Owned<OrtSession> open_with_provider(const Runtime& runtime, Model& model,
                                     const OrtSessionOptions& options) {
  if (!has_bf16(model)) return open_session(runtime, model.files.front(), options);
  const TemporaryFolder folder;
  const fs::path staged = stage(model, folder.path(), runtime.base->GetVersionString());
  // Unless it is asked for the CPU provider, the runtime warns that it uses that too. It has no way
  // to tell whether the options ask for it already.
  try {
    return open_session(runtime, staged,
                        *with_providers(runtime, options, {kProviderName, "CPUExecutionProvider"}));
  } catch (const InputError& error) {
    if (std::string_view(error.what()).find("already been registered") == std::string_view::npos)
      throw;
  }
  return open_session(runtime, staged, *with_providers(runtime, options, {kProviderName}));
}

OrtSession* detail::create_session(const OrtApiBase& runtime, OrtEnv& environment,
                                   const fs::path& model, const OrtSessionOptions& options,
                                   std::vector<std::string>* warnings) {
  Model loaded = load_model(model);
  auto session = open_with_provider(
      {.api = runtime.GetApi(kRuntimeApiVersion), .environment = &environment, .base = &runtime},
      loaded, options);
  if (warnings != nullptr) *warnings = loaded.warnings;
  return session.release();
}

}  // namespace mezzo::onnx
