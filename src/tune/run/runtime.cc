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

std::vector<fs::path> usual_places() {
  std::vector<fs::path> places;
  Dl_info own{};
  if (dladdr(reinterpret_cast<const void*>(&load_runtime), &own) != 0) {
    std::error_code missing;
    const fs::path packages =
        fs::weakly_canonical(own.dli_fname, missing).parent_path().parent_path();
    for (const auto& entry : fs::directory_iterator(packages / "onnxruntime" / "capi", missing)) {
      if (entry.path().filename().string().starts_with("libonnxruntime.so"))
        places.push_back(entry);
    }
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

}  // namespace mezzo::onnx
