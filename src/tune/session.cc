#include "tune/session.h"

#include <algorithm>
#include <cstdlib>

#include "onnx/elements.h"
#include "tune/runtime.h"
#include "tune/values.h"

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;

// The probe as a custom op. Its nodes run one at a time, in the thread that runs the session.
struct Probes : OrtCustomOp {
  const Runtime* runtime = nullptr;
  std::span<const Site> sites;
  std::vector<Observation> observations;
  bool sketched = false;
};

struct Kernel {
  Probes* probes;
  std::size_t site;
};

void compute(const Kernel& kernel, OrtKernelContext* context) {
  Probes& probes = *kernel.probes;
  const Runtime& runtime = *probes.runtime;
  const OrtValue* input = nullptr;
  runtime.check(runtime.api->KernelContext_GetInput(context, 0, &input));
  const std::vector<std::int64_t> shape = shape_of(runtime, *input);
  OrtValue* output = nullptr;
  runtime.check(
      runtime.api->KernelContext_GetOutput(context, 0, shape.data(), shape.size(), &output));
  const auto floats = [&](const OrtValue* value) {
    void* data = nullptr;
    runtime.check(runtime.api->GetTensorMutableData(const_cast<OrtValue*>(value), &data));
    return std::span(static_cast<float*>(data), count_of(shape));
  };
  Observation& observation = probes.observations.at(kernel.site);
  if (observation.visits == 0) observation.shape = shape;
  observe(floats(input), probes.sites[kernel.site].dtype, probes.sketched, floats(output),
          observation);
}

OrtCustomOp probe_op() {
  OrtCustomOp op = {.version = kRuntimeApiVersion};
  op.GetName = [](const OrtCustomOp*) { return kProbeOp; };
  op.GetExecutionProviderType = [](const OrtCustomOp*) -> const char* { return nullptr; };
  op.GetInputTypeCount = op.GetOutputTypeCount = [](const OrtCustomOp*) -> size_t { return 1; };
  op.GetInputType = op.GetOutputType = [](const OrtCustomOp*, size_t) {
    return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
  };
  op.GetInputCharacteristic =
      op.GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_REQUIRED; };
  op.GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
  op.CreateKernelV2 = [](const OrtCustomOp* self, const OrtApi* api, const OrtKernelInfo* info,
                         void** kernel) {
    std::int64_t site = 0;
    OrtStatus* status = api->KernelInfoGetAttribute_int64(info, kProbeAttribute, &site);
    auto* probes = static_cast<Probes*>(const_cast<OrtCustomOp*>(self));
    if (status == nullptr)
      *kernel = new Kernel{.probes = probes, .site = static_cast<size_t>(site)};
    return status;
  };
  op.KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  op.KernelComputeV2 = [](void* opaque, OrtKernelContext* context) -> OrtStatus* {
    const Kernel& kernel = *static_cast<Kernel*>(opaque);
    try {
      compute(kernel, context);
    } catch (const std::exception& error) {
      return kernel.probes->runtime->api->CreateStatus(ORT_FAIL, error.what());
    }
    return nullptr;
  };
  return op;
}

class TemporaryFolder {
 public:
  TemporaryFolder() : path_(fs::temp_directory_path() / "mezzo-XXXXXX") {
    if (mkdtemp(path_.data()) != nullptr) return;
    throw fs::filesystem_error("cannot write", path_, {errno, std::generic_category()});
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] fs::path path() const { return path_; }

 private:
  std::string path_;
};

Owned<OrtSession> open(const Runtime& runtime, const Model& model, OrtCustomOpDomain* domain) {
  const OrtApi& api = *runtime.api;
  OrtSessionOptions* options = nullptr;
  runtime.check(api.CreateSessionOptions(&options));
  const Owned<OrtSessionOptions> owned(options, api.ReleaseSessionOptions);
  runtime.check(api.SetSessionGraphOptimizationLevel(options, ORT_DISABLE_ALL));
  runtime.check(api.SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_FATAL));
  if (domain != nullptr) runtime.check(api.AddCustomOpDomain(options, domain));
  OrtSession* session = nullptr;
  if (fits_one_file(model)) {
    const std::string bytes = serialize(model);
    runtime.check(api.CreateSessionFromArray(runtime.environment, bytes.data(), bytes.size(),
                                             options, &session));
  } else {
    const TemporaryFolder folder;
    const fs::path path = folder.path() / "model.onnx";
    ModelDraft(model, path).commit();
    runtime.check(api.CreateSession(runtime.environment, path.c_str(), options, &session));
  }
  return {session, api.ReleaseSession};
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
                                         std::span<const char* const> names,
                                         std::span<const OrtValue* const> feeds) {
  const std::vector<std::string> outputs = output_names(runtime, session);
  std::vector<const char*> wanted(outputs.size());
  std::ranges::transform(outputs, wanted.begin(), &std::string::c_str);
  std::vector<OrtValue*> results(wanted.size());
  runtime.check(runtime.api->Run(&session, nullptr, names.data(), feeds.data(), feeds.size(),
                                 wanted.data(), wanted.size(), results.data()));
  std::vector<Owned<OrtValue>> owned;
  owned.reserve(results.size());
  for (OrtValue* result : results) owned.emplace_back(result, runtime.api->ReleaseValue);
  return owned;
}

Owned<OrtValue> to_value(const Runtime& runtime, const Input& input, const Arrays& arrays) {
  if (!input.sequence) return to_tensor(runtime, arrays.at(0));
  if (!arrays.empty()) return to_sequence(runtime, arrays);
  const auto session = open(runtime, empty_sequence_model(input.type), nullptr);
  return std::move(run_session(runtime, *session, {}, {}).front());
}

}  // namespace

struct Session::State {
  Probes probes;
  Owned<OrtCustomOpDomain> domain = {nullptr, nullptr};
  Owned<OrtSession> session = {nullptr, nullptr};
};

Session::Session(const Model& model, std::span<const Site> sites, const fs::path& library) {
  const Runtime& runtime = load_runtime(library);
  state_ = std::make_unique<State>(
      Probes{probe_op(), &runtime, sites, std::vector<Observation>(sites.size())});
  OrtCustomOpDomain* domain = nullptr;
  runtime.check(runtime.api->CreateCustomOpDomain(kProbeDomain, &domain));
  state_->domain = {domain, runtime.api->ReleaseCustomOpDomain};
  runtime.check(runtime.api->CustomOpDomain_Add(domain, &state_->probes));
  state_->session = open(runtime, model, domain);
}

Session::~Session() = default;

std::vector<Arrays> Session::run(const Sample& sample, std::span<const Input> inputs,
                                 bool sketched) {
  const Runtime& runtime = *state_->probes.runtime;
  state_->probes.sketched = sketched;
  std::vector<Owned<OrtValue>> owned;
  std::vector<const char*> names;
  std::vector<const OrtValue*> feeds;
  for (const Input& input : inputs) {
    const auto feed = sample.find(input.name);
    if (feed == sample.end()) continue;
    names.push_back(input.name.c_str());
    feeds.push_back(owned.emplace_back(to_value(runtime, input, feed->second)).get());
  }
  std::vector<Arrays> outputs;
  for (const auto& result : run_session(runtime, *state_->session, names, feeds)) {
    outputs.push_back(to_arrays(runtime, *result));
  }
  return outputs;
}

std::vector<Observation>& Session::observations() { return state_->probes.observations; }

}  // namespace mezzo::onnx
