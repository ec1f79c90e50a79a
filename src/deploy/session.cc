#define ORT_API_MANUAL_INIT  // This library does not link the runtime.
#include "mezzo/session.h"

#include "onnx/rewrite/provider_fallback.h"
#include "tune/run/plugin.h"
#include "tune/run/running.h"

namespace mezzo::onnx {

OrtSession* detail::create_session(const OrtApiBase& runtime, OrtEnv& environment,
                                   const std::filesystem::path& model,
                                   const OrtSessionOptions& options,
                                   std::vector<std::string>* warnings) {
  const Runtime host = {
      .api = runtime.GetApi(kRuntimeApiVersion), .environment = &environment, .base = &runtime};
  Model loaded = load_model(model);
  auto session = has_bf16(loaded) ? open_with_plugin(host, loaded, options)
                                  : open_session(host, model, options);
  if (warnings != nullptr) *warnings = loaded.warnings;
  return session.release();
}

}  // namespace mezzo::onnx
