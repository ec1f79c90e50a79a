#define ORT_API_MANUAL_INIT  // This library does not link the runtime.
#include "mezzo/session.h"

#include "tune/run/plugin.h"
#include "tune/run/running.h"

namespace mezzo::onnx {

OrtSession* detail::create_session(const OrtApiBase& runtime, OrtEnv& environment,
                                   const std::filesystem::path& model,
                                   const OrtSessionOptions& options,
                                   std::vector<std::string>* warnings) {
  const Runtime host = {
      .api = runtime.GetApi(kRuntimeApiVersion), .environment = &environment, .base = &runtime};
  std::optional<Model> loaded = load_if_bf16(
      {.path = model, .weights_folder = config_entry(host, options, kWeightsFolderKey)},
      runtime.GetVersionString());
  auto session =
      loaded ? open_with_plugin(host, *loaded, options) : open_session(host, model, options);
  if (warnings != nullptr) *warnings = loaded ? loaded->warnings : std::vector<std::string>();
  return session.release();
}

}  // namespace mezzo::onnx
