#include "tune/run/session.h"

#include <algorithm>
#include <array>
#include <format>
#include <thread>

#include "onnx/io/elements.h"
#include "tune/metrics/distance.h"
#include "tune/run/running.h"
#include "tune/run/values.h"
#include "tune/sums/narrow_sums.h"

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;

// What the custom ops share. Their nodes run one at a time.
struct Notes {
  const Runtime* runtime = nullptr;
  const Sites* sites = nullptr;
  std::vector<Observation> observations;
  std::vector<double> sum_errors;
  bool sketched = false;
};

// One run of one node.
struct Call {
  const Runtime& runtime;
  OrtKernelContext* context;

  // Null if it is left out.
  [[nodiscard]] OrtValue* value(std::size_t index) const {
    const OrtValue* input = nullptr;
    runtime.check(runtime.api->KernelContext_GetInput(context, index, &input));
    return const_cast<OrtValue*>(input);
  }

  [[nodiscard]] float* floats(OrtValue* tensor) const {
    void* data = nullptr;
    runtime.check(runtime.api->GetTensorMutableData(tensor, &data));
    return static_cast<float*>(data);
  }

  [[nodiscard]] Operands::Tensor input(std::size_t index) const {
    OrtValue* tensor = value(index);
    if (tensor == nullptr) return {};
    return {.data = floats(tensor), .shape = shape_of(runtime, *tensor)};
  }

  [[nodiscard]] std::span<float> output(const Shape& shape) const {
    OrtValue* tensor = nullptr;
    runtime.check(
        runtime.api->KernelContext_GetOutput(context, 0, shape.data(), shape.size(), &tensor));
    return {floats(tensor), static_cast<std::size_t>(count_of(shape))};
  }

  [[nodiscard]] kernels::Threads threads() const {
    const auto run = [*this](std::size_t count, std::function<void()> work) {
      const auto task = [](void* opaque, size_t) { (*static_cast<decltype(work)*>(opaque))(); };
      runtime.check(runtime.api->KernelContext_ParallelFor(context, task, count, 0, &work));
    };
    return {.count = std::max(1U, std::thread::hardware_concurrency()), .run = run};
  }
};

void probe(const Call& call, std::size_t site, Notes& notes) {
  const auto [data, shape] = call.input(0);
  const std::span<float> output = call.output(shape);
  Observation& observation = notes.observations.at(site);
  if (observation.visits == 0 || count_of(shape) > count_of(observation.shape))
    observation.shape = shape;
  observe({data, output.size()}, notes.sites->probes[site].dtype, notes.sketched, output,
          observation);
}

void sum(const Call& call, std::size_t site, Notes& notes) {
  Operands operands = {.exact = call.input(0),
                       .first = call.input(1),
                       .second = call.input(2),
                       .third = call.input(3)};
  if (OrtValue* axes = call.value(kSumInputs - 1)) {
    for (const double axis : to_arrays(call.runtime, *axes).front().numbers())
      operands.axes.push_back(static_cast<std::int64_t>(axis));
  }
  const std::span<float> output = call.output(operands.exact.shape);
  const std::span exact(operands.exact.data, output.size());
  const SumSite& point = notes.sites->sums.at(site);
  emulate_sums({.node = point.node,
                .summation = point.summation,
                .operands = std::move(operands),
                .result = output.data(),
                .threads = call.threads()});
  notes.sum_errors[site] = std::max(notes.sum_errors[site], distance(exact, output));
}

struct Op : OrtCustomOp {
  const char* name = nullptr;
  std::size_t inputs = 0;
  void (*compute)(const Call&, std::size_t site, Notes&) = nullptr;
  Notes* notes = nullptr;
};

struct Kernel {
  const Op* op;
  std::size_t site;
};

// No exception may pass through the runtime.
OrtStatus* status_of(const Runtime& runtime, const auto& work) {
  try {
    work();
  } catch (const std::exception& error) {
    return runtime.api->CreateStatus(ORT_FAIL, error.what());
  }
  return nullptr;
}

OrtCustomOp op_functions() {
  OrtCustomOp op = {.version = kRuntimeApiVersion};
  op.GetName = [](const OrtCustomOp* self) { return static_cast<const Op*>(self)->name; };
  op.GetExecutionProviderType = [](const OrtCustomOp*) -> const char* { return nullptr; };
  op.GetInputTypeCount = [](const OrtCustomOp* self) {
    return static_cast<const Op*>(self)->inputs;
  };
  op.GetOutputTypeCount = [](const OrtCustomOp*) -> size_t { return 1; };
  op.GetInputType = op.GetOutputType = [](const OrtCustomOp*, size_t index) {
    return index == kSumInputs - 1 ? ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED
                                   : ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
  };
  op.GetInputCharacteristic = op.GetOutputCharacteristic = [](const OrtCustomOp*, size_t index) {
    return index < 2 ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
  };
  op.GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
  op.CreateKernelV2 = [](const OrtCustomOp* self, const OrtApi* api, const OrtKernelInfo* info,
                         void** kernel) {
    std::int64_t site = 0;
    OrtStatus* status = api->KernelInfoGetAttribute_int64(info, kSiteAttribute, &site);
    if (status == nullptr)
      *kernel = new Kernel{.op = static_cast<const Op*>(self), .site = static_cast<size_t>(site)};
    return status;
  };
  op.KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  op.KernelComputeV2 = [](void* opaque, OrtKernelContext* context) {
    const Kernel& kernel = *static_cast<Kernel*>(opaque);
    Notes& notes = *kernel.op->notes;
    const Call call = {.runtime = *notes.runtime, .context = context};
    return status_of(call.runtime, [&] { kernel.op->compute(call, kernel.site, notes); });
  };
  return op;
}

// The runtime shows an unknown rank as 0, and would take -1 for a size.
void copy_shape(const Runtime& runtime, OrtShapeInferContext* context) {
  const OrtApi& api = *runtime.api;
  OrtTensorTypeAndShapeInfo* input = nullptr;  // The context owns it.
  runtime.check(api.ShapeInferContext_GetInputTypeShape(context, 1, &input));
  const Shape shape = shape_of(runtime, *input);
  if (shape.empty()) return;
  std::int64_t site = 0;
  const OrtOpAttr* attribute = nullptr;
  std::size_t size = 0;
  runtime.check(api.ShapeInferContext_GetAttribute(context, kSiteAttribute, &attribute));
  runtime.check(api.ReadOpAttr(attribute, ORT_OP_ATTR_INT, &site, sizeof site, &size));
  std::vector<std::string> names;
  for (const std::int64_t known : shape)
    names.push_back(known < 0 ? std::format("probe_{}_{}", site, names.size()) : "");
  std::vector<const char*> pointers(names.size());
  std::ranges::transform(names, pointers.begin(), &std::string::c_str);
  OrtTensorTypeAndShapeInfo* made = nullptr;
  runtime.check(api.CreateTensorTypeAndShapeInfo(&made));
  const Owned<OrtTensorTypeAndShapeInfo> output(made, api.ReleaseTensorTypeAndShapeInfo);
  runtime.check(api.SetTensorElementType(made, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT));
  runtime.check(api.SetDimensions(made, shape.data(), shape.size()));
  runtime.check(api.SetSymbolicDimensions(made, pointers.data(), pointers.size()));
  runtime.check(api.ShapeInferContext_SetOutputTypeShape(context, 0, made));
}

OrtCustomOp shaped_op_functions() {
  OrtCustomOp op = op_functions();
  op.InferOutputShapeFn = [](const OrtCustomOp* self, OrtShapeInferContext* context) {
    const Runtime& runtime = *static_cast<const Op*>(self)->notes->runtime;
    return status_of(runtime, [&] { copy_shape(runtime, context); });
  };
  return op;
}

Owned<OrtSessionOptions> as_written(const Runtime& runtime, const Sites& sites) {
  auto options = quiet_options(runtime);
  runtime.check(runtime.api->SetSessionGraphOptimizationLevel(options.get(), ORT_DISABLE_ALL));
  // The runtime's search for buffers to reuse takes quadratic time in the tensors of open size.
  // Only its parallel mode leaves that out, at the price of a thread that spins. The nodes of one
  // provider still run in one stream.
  constexpr std::int64_t kManyOpenSizes = 500;
  if (std::ranges::count(sites.probes, true, &ProbeSite::open) > kManyOpenSizes) {
    runtime.check(runtime.api->SetSessionExecutionMode(options.get(), ORT_PARALLEL));
    runtime.check(runtime.api->SetInterOpNumThreads(options.get(), 2));
  }
  // A session runs only a few times, and its threads mostly wait for a probe.
  for (const auto& [key, value] : {std::pair("session.inter_op.allow_spinning", "0"),
                                   std::pair("session.intra_op.allow_spinning", "0"),
                                   std::pair("session.disable_prepacking", "1")}) {
    runtime.check(runtime.api->AddSessionConfigEntry(options.get(), key, value));
  }
  return options;
}

}  // namespace

struct Session::State {
  Notes notes;
  std::array<Op, 3> ops = {Op{shaped_op_functions(), kShapedProbeOp, 2, probe, &notes},
                           Op{op_functions(), kProbeOp, 1, probe, &notes},
                           Op{op_functions(), kSumOp, kSumInputs, sum, &notes}};
  Owned<OrtCustomOpDomain> domain = {nullptr, nullptr};
  Owned<OrtSession> session = {nullptr, nullptr};
};

Session::Session(const Model& model, const Sites& sites, const fs::path& library) {
  const Runtime& runtime = load_runtime(library);
  state_ =
      std::make_unique<State>(Notes{.runtime = &runtime,
                                    .sites = &sites,
                                    .observations = std::vector<Observation>(sites.probes.size()),
                                    .sum_errors = std::vector<double>(sites.sums.size())});
  OrtCustomOpDomain* domain = nullptr;
  runtime.check(runtime.api->CreateCustomOpDomain(kEmulationDomain, &domain));
  state_->domain = {domain, runtime.api->ReleaseCustomOpDomain};
  for (const Op& op : state_->ops) runtime.check(runtime.api->CustomOpDomain_Add(domain, &op));
  const auto options = as_written(runtime, sites);
  runtime.check(runtime.api->AddCustomOpDomain(options.get(), domain));
  state_->session = open_session(runtime, model, *options);
}

Session::~Session() = default;

std::vector<Arrays> Session::run(const Sample& sample, std::span<const Input> inputs,
                                 bool sketched) {
  const Runtime& runtime = *state_->notes.runtime;
  state_->notes.sketched = sketched;
  OrtSession& session = *state_->session;
  const Feed feed(runtime, sample, inputs);
  std::vector<Arrays> outputs;
  for (const auto& result : run_session(runtime, session, feed, output_names(runtime, session))) {
    outputs.push_back(to_arrays(runtime, *result));
  }
  return outputs;
}

std::vector<Observation>& Session::observations() { return state_->notes.observations; }

const std::vector<double>& Session::sum_errors() const { return state_->notes.sum_errors; }

}  // namespace mezzo::onnx
