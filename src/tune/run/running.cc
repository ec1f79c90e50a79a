#include "tune/run/running.h"

#include <algorithm>
#include <cstdlib>

#include "onnx/rewrite/emulate.h"
#include "tune/run/values.h"

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;

Owned<OrtValue> to_value(const Runtime& runtime, const Input& input, const Arrays& arrays) {
  if (!input.sequence) return to_tensor(runtime, arrays.at(0));
  if (!arrays.empty()) return to_sequence(runtime, arrays);
  const auto session =
      open_session(runtime, empty_sequence_model(input.type), *quiet_options(runtime));
  return std::move(run_session(runtime, *session, {}, output_names(runtime, *session)).front());
}

}  // namespace

TemporaryFolder::TemporaryFolder() : path_(fs::temp_directory_path() / "mezzo-XXXXXX") {
  if (mkdtemp(path_.data()) != nullptr) return;
  throw fs::filesystem_error("cannot write", path_, {errno, std::generic_category()});
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

Owned<OrtSessionOptions> quiet_options(const Runtime& runtime) {
  OrtSessionOptions* made = nullptr;
  runtime.check(runtime.api->CreateSessionOptions(&made));
  Owned<OrtSessionOptions> options(made, runtime.api->ReleaseSessionOptions);
  runtime.check(runtime.api->SetSessionLogSeverityLevel(made, ORT_LOGGING_LEVEL_FATAL));
  return options;
}

Owned<OrtSession> open_session(const Runtime& runtime, const fs::path& model,
                               const OrtSessionOptions& options) {
  OrtSession* session = nullptr;
  runtime.check(runtime.api->CreateSession(runtime.environment, model.c_str(), &options, &session));
  return {session, runtime.api->ReleaseSession};
}

Owned<OrtSession> open_session(const Runtime& runtime, const Model& model,
                               const OrtSessionOptions& options) {
  if (!fits_one_file(model)) {
    const TemporaryFolder folder;
    const fs::path path = folder.path() / "model.onnx";
    ModelDraft(model, path).commit();
    return open_session(runtime, path, options);
  }
  const std::string bytes = serialize(model);
  OrtSession* session = nullptr;
  runtime.check(runtime.api->CreateSessionFromArray(runtime.environment, bytes.data(), bytes.size(),
                                                    &options, &session));
  return {session, runtime.api->ReleaseSession};
}

Feed::Feed(const Runtime& runtime, const Sample& sample, std::span<const Input> inputs) {
  for (const Input& input : inputs) {
    const auto arrays = sample.find(input.name);
    if (arrays == sample.end()) continue;
    names.push_back(input.name.c_str());
    values.push_back(to_value(runtime, input, arrays->second));
  }
}

std::vector<std::string> output_names(const Runtime& runtime, const OrtSession& session) {
  const OrtApi& api = *runtime.api;
  OrtAllocator* allocator = nullptr;
  runtime.check(api.GetAllocatorWithDefaultOptions(&allocator));
  std::size_t count = 0;
  runtime.check(api.SessionGetOutputCount(&session, &count));
  std::vector<std::string> names;
  for (std::size_t i = 0; i < count; ++i) {
    char* name = nullptr;
    runtime.check(api.SessionGetOutputName(&session, i, allocator, &name));
    names.emplace_back(name);
    runtime.check(api.AllocatorFree(allocator, name));
  }
  return names;
}

std::vector<Owned<OrtValue>> run_session(const Runtime& runtime, OrtSession& session,
                                         const Feed& feed, std::span<const std::string> outputs) {
  std::vector<const OrtValue*> values(feed.values.size());
  std::ranges::transform(feed.values, values.begin(), &Owned<OrtValue>::get);
  std::vector<const char*> wanted(outputs.size());
  std::ranges::transform(outputs, wanted.begin(), &std::string::c_str);
  std::vector<OrtValue*> results(wanted.size());
  runtime.check(runtime.api->Run(&session, nullptr, feed.names.data(), values.data(), values.size(),
                                 wanted.data(), wanted.size(), results.data()));
  std::vector<Owned<OrtValue>> owned;
  owned.reserve(results.size());
  for (OrtValue* result : results) owned.emplace_back(result, runtime.api->ReleaseValue);
  return owned;
}

}  // namespace mezzo::onnx
