#include "tune/run/runtime.h"

#include <dlfcn.h>

#include <format>
#include <map>
#include <mutex>
#include <vector>

#include "mezzo/error.h"

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;

// That of the shared library which holds `address`.
fs::path folder_of(const void* address) {
  Dl_info library{};
  std::error_code missing;
  if (dladdr(address, &library) == 0) return {};
  return fs::weakly_canonical(library.dli_fname, missing).parent_path();
}

fs::path own_packages() {
  return folder_of(reinterpret_cast<const void*>(&load_runtime)).parent_path();
}

std::vector<fs::path> usual_places() {
  std::vector<fs::path> places;
  std::error_code missing;
  for (const auto& entry :
       fs::directory_iterator(own_packages() / "onnxruntime" / "capi", missing)) {
    if (entry.path().filename().string().starts_with("libonnxruntime.so")) places.push_back(entry);
  }
  places.insert(places.end(), {"libonnxruntime.so.1", "libonnxruntime.so"});
  return places;
}

void* open_library(const fs::path& library) {
  for (const fs::path& place :
       library.empty() ? usual_places() : std::vector{fs::absolute(library)}) {
    if (void* handle = dlopen(place.c_str(), RTLD_NOW | RTLD_LOCAL)) return handle;
  }
  throw InputError(std::format(
      "running a model needs ONNX Runtime; install it with `pip install onnxruntime`, or give its "
      "library with --onnxruntime ({})",
      dlerror()));  // NOLINT(concurrency-mt-unsafe): glibc keeps one for each thread.
}

Runtime start(const fs::path& library) {
  auto* entry =
      reinterpret_cast<decltype(&OrtGetApiBase)>(dlsym(open_library(library), "OrtGetApiBase"));
  if (entry == nullptr)
    throw InputError(std::format("{} is not ONNX Runtime's library", library.string()));
  Runtime runtime = {.api = entry()->GetApi(kRuntimeApiVersion), .base = entry()};
  if (runtime.api == nullptr) {
    throw InputError(std::format("ONNX Runtime {} is too old; install 1.{} or later",
                                 entry()->GetVersionString(), kRuntimeApiVersion));
  }
  runtime.check(runtime.api->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "mezzo", &runtime.environment));
  return runtime;
}

}  // namespace

void Runtime::check(OrtStatus* status) const {
  if (status == nullptr) return;
  const Owned<OrtStatus> owned(status, api->ReleaseStatus);
  throw InputError(api->GetErrorMessage(status));
}

const Runtime& load_runtime(const fs::path& library) {
  static std::mutex mutex;
  static std::map<fs::path, Runtime> loaded;
  const std::scoped_lock lock(mutex);
  if (!loaded.contains(library)) loaded.emplace(library, start(library));
  return loaded.at(library);
}

std::vector<fs::path> package_folders(const Runtime& runtime) {
  return {folder_of(runtime.base).parent_path().parent_path(), own_packages()};
}

}  // namespace mezzo::onnx
