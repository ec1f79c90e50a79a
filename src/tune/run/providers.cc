#include "tune/run/providers.h"

#include <algorithm>
#include <array>
#include <format>
#include <mutex>
#include <span>
#include <vector>

#include "core/text.h"
#include "mezzo/error.h"
#include "provider/contract.h"

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;

struct Cure {
  std::string_view provider;
  std::string_view if_missing;
  std::string_view if_idle;  // It is installed, but does not start.
};

constexpr std::string_view kGpuBuild = "install onnxruntime-gpu in place of onnxruntime";
constexpr std::string_view kGpuDriver = "check that this machine has a GPU and NVIDIA's libraries";

// NOLINTBEGIN(modernize-use-designated-initializers)
constexpr auto kCures = std::to_array<Cure>({
    {"webgpu", "install it with `pip install --upgrade onnxruntime onnxruntime-ep-webgpu`",
     "it needs ONNX Runtime 1.24.4 or later and a Vulkan driver, and a driver with no GPU also "
     "needs ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1"},
    {"cuda", kGpuBuild, kGpuDriver},
    {"tensorrt", kGpuBuild, kGpuDriver},
});
// NOLINTEND(modernize-use-designated-initializers)

Cure cure_for(std::string_view provider) {
  const auto* found = std::ranges::find(kCures, provider, &Cure::provider);
  return found != kCures.end() ? *found : Cure{.if_idle = "check its installation"};
}

const OrtEpDevice* find_device(const OrtApi& api, const Runtime& runtime, std::string_view name) {
  const OrtEpDevice* const* devices = nullptr;
  std::size_t count = 0;
  runtime.check(api.GetEpDevices(runtime.environment, &devices, &count));
  for (const OrtEpDevice* device : std::span(devices, count)) {
    if (short_provider_name(api.EpDevice_EpName(device)) == name) return device;
  }
  return nullptr;
}

std::vector<std::string> built_in_providers(const Runtime& runtime) {
  char** names = nullptr;
  int count = 0;
  runtime.check(runtime.api->GetAvailableProviders(&names, &count));
  std::vector<std::string> providers(names, names + count);
  runtime.check(runtime.api->ReleaseAvailableProviders(names, count));
  return providers;
}

fs::path find_plugin(const Runtime& runtime, const std::string& provider) {
  for (const fs::path& packages : package_folders(runtime)) {
    std::error_code missing;
    for (const auto& entry :
         fs::directory_iterator(packages / ("onnxruntime_ep_" + provider), missing)) {
      if (entry.path().filename() == std::format("libonnxruntime_providers_{}.so", provider))
        return entry.path();
    }
  }
  return {};
}

template <class Settings>
void add_with_settings(const Runtime& runtime, OrtSessionOptions& options,
                       OrtStatus* (*create)(Settings**), void (*release)(Settings*),
                       OrtStatus* (*append)(OrtSessionOptions*, const Settings*)) {
  Settings* made = nullptr;
  runtime.check(create(&made));
  const Owned<Settings> settings(made, release);
  runtime.check(append(&options, made));
}

void add_built_in(const Runtime& runtime, OrtSessionOptions& options, const std::string& name) {
  const OrtApi& api = *runtime.api;
  const std::string provider = short_provider_name(name);
  if (provider == "cuda") {
    add_with_settings(runtime, options, api.CreateCUDAProviderOptions,
                      api.ReleaseCUDAProviderOptions,
                      api.SessionOptionsAppendExecutionProvider_CUDA_V2);
  } else if (provider == "tensorrt") {
    add_with_settings(runtime, options, api.CreateTensorRTProviderOptions,
                      api.ReleaseTensorRTProviderOptions,
                      api.SessionOptionsAppendExecutionProvider_TensorRT_V2);
  } else if (provider != "cpu") {
    runtime.check(
        api.SessionOptionsAppendExecutionProvider(&options, name.c_str(), nullptr, nullptr, 0));
  }
}

[[noreturn]] void refuse_missing(const Runtime& runtime, const std::string& provider,
                                 std::vector<std::string> names) {
  std::ranges::transform(names, names.begin(), short_provider_name);
  names.push_back(short_provider_name(kProviderName));
  for (const Cure& cure : kCures) {
    if (closest(provider, {{std::string(cure.provider)}})) names.emplace_back(cure.provider);
  }
  const std::string_view cure = cure_for(provider).if_missing;
  throw InputError(std::format(
      R"(ONNX Runtime {} has no provider "{}"; {})", runtime.base->GetVersionString(), provider,
      cure.empty()
          ? suggest(provider, names)
          : std::format("{}, or give the program another ONNX Runtime with --onnxruntime", cure)));
}

}  // namespace

std::string short_provider_name(std::string_view name) {
  const std::string lower = lowercase(trim(name));
  return lower.substr(0, lower.rfind("executionprovider"));
}

bool add_device(const Runtime& runtime, OrtSessionOptions& options, std::string_view provider,
                const fs::path& library) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const OrtApi& api = *runtime.base->GetApi(kProviderApiVersion);
  const std::string name = short_provider_name(provider);
  if (!library.empty() && find_device(api, runtime, name) == nullptr) {
    runtime.check(api.RegisterExecutionProviderLibrary(
        runtime.environment, std::string(provider).c_str(), library.c_str()));
    // So that the next attempt says the same.
    if (find_device(api, runtime, name) == nullptr) {
      runtime.check(api.UnregisterExecutionProviderLibrary(runtime.environment,
                                                           std::string(provider).c_str()));
    }
  }
  const OrtEpDevice* device = find_device(api, runtime, name);
  if (device == nullptr) return false;
  runtime.check(api.SessionOptionsAppendExecutionProvider_V2(&options, runtime.environment, &device,
                                                             1, nullptr, nullptr, 0));
  return true;
}

void add_provider(const Runtime& runtime, OrtSessionOptions& options, const std::string& provider) {
  const std::vector<std::string> names = built_in_providers(runtime);
  const auto built_in = std::ranges::find(names, provider, short_provider_name);
  const fs::path plugin = find_plugin(runtime, provider);
  if (built_in == names.end() && plugin.empty()) refuse_missing(runtime, provider, names);
  try {
    if (built_in != names.end()) {
      add_built_in(runtime, options, *built_in);
    } else if (runtime.base->GetApi(kProviderApiVersion) == nullptr) {
      throw InputError("this ONNX Runtime takes no plugins");
    } else if (!add_device(runtime, options, provider, plugin)) {
      throw InputError("it finds no device");
    }
  } catch (const InputError& error) {
    throw InputError(std::format("the {} provider does not start ({}); {}", provider,
                                 one_line(error.what()), cure_for(provider).if_idle));
  }
}

}  // namespace mezzo::onnx
