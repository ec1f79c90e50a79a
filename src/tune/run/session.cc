#include "tune/run/session.h"

#include "onnx/io/elements.h"
#include "tune/run/running.h"
#include "tune/run/values.h"

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;

// The probe as a custom op. Its nodes run one at a time, in the thread that runs the session.
struct Probes : OrtCustomOp {
  const Runtime* runtime = nullptr;
  std::span<const ProbePoint> points;
  std::vector<Observation> observations;
  bool sketched = false;
};

struct Kernel {
  Probes* probes;
  std::size_t point;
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
  Observation& observation = probes.observations.at(kernel.point);
  if (observation.visits == 0) observation.shape = shape;
  observe(floats(input), probes.points[kernel.point].dtype, probes.sketched, floats(output),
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
    std::int64_t point = 0;
    OrtStatus* status = api->KernelInfoGetAttribute_int64(info, kProbeAttribute, &point);
    auto* probes = static_cast<Probes*>(const_cast<OrtCustomOp*>(self));
    if (status == nullptr)
      *kernel = new Kernel{.probes = probes, .point = static_cast<size_t>(point)};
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

}  // namespace

struct Session::State {
  Probes probes;
  Owned<OrtCustomOpDomain> domain = {nullptr, nullptr};
  Owned<OrtSession> session = {nullptr, nullptr};
};

Session::Session(const Model& model, std::span<const ProbePoint> points, const fs::path& library) {
  const Runtime& runtime = load_runtime(library);
  state_ = std::make_unique<State>(
      Probes{probe_op(), &runtime, points, std::vector<Observation>(points.size())});
  OrtCustomOpDomain* domain = nullptr;
  runtime.check(runtime.api->CreateCustomOpDomain(kProbeDomain, &domain));
  state_->domain = {domain, runtime.api->ReleaseCustomOpDomain};
  runtime.check(runtime.api->CustomOpDomain_Add(domain, &state_->probes));
  const auto options = quiet_options(runtime);
  runtime.check(runtime.api->SetSessionGraphOptimizationLevel(options.get(), ORT_DISABLE_ALL));
  runtime.check(runtime.api->AddCustomOpDomain(options.get(), domain));
  state_->session = open_session(runtime, model, *options);
}

Session::~Session() = default;

std::vector<Arrays> Session::run(const Sample& sample, std::span<const Input> inputs,
                                 bool sketched) {
  const Runtime& runtime = *state_->probes.runtime;
  state_->probes.sketched = sketched;
  OrtSession& session = *state_->session;
  const Feed feed(runtime, sample, inputs);
  std::vector<Arrays> outputs;
  for (const auto& result : run_session(runtime, session, feed, output_names(runtime, session))) {
    outputs.push_back(to_arrays(runtime, *result));
  }
  return outputs;
}

std::vector<Observation>& Session::observations() { return state_->probes.observations; }

}  // namespace mezzo::onnx
