// The plugin's side of ONNX Runtime's interface for execution providers. No exception leaves it.

#include <malloc.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <span>
#include <string>

#include "provider/contract.h"
#include "provider/idioms.h"
#include "provider/partition.h"
#include "provider/program/runner.h"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace mezzo::provider {
namespace {

// Never ORT_EP_FAIL, after which Python tries again without the plugin and reports another cause.
OrtStatus* guarded(Api api, const auto& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return api->CreateStatus(ORT_FAIL, "mezzo's provider is out of memory");
  } catch (const std::invalid_argument& error) {
    return api->CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return api->CreateStatus(ORT_FAIL, error.what());
  }
}

// The runtime does not say how many threads a session has. This many tasks are offered to them.
std::size_t usable_cores() {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof(set), &set) == 0 ? std::max(CPU_COUNT(&set), 2) : 64;
}

// Shows ThreadSanitizer an ordering that the runtime's pool, which it cannot see into, provides.
struct Handover {
#ifdef __SANITIZE_THREAD__
  void give() { __tsan_release(this); }
  void take() { __tsan_acquire(this); }
#else
  void give() {}
  void take() {}
#endif
};

void run_on_session_threads(Api api, const OrtKernelContext* context, std::size_t workers,
                            const std::function<void()>& work) {
  struct Job {
    const std::function<void()>& work;
    Handover start;
    Handover end;
  } job = {.work = work};
  const auto call = [](void* opaque, std::size_t) noexcept {
    Job& shared = *static_cast<Job*>(opaque);
    shared.start.take();
    shared.work();
    shared.end.give();
  };
  job.start.give();
  api.check(api->KernelContext_ParallelFor(context, call, workers, 0, &job));
  job.end.take();
}

struct FusedKernel : OrtNodeComputeInfo {
  FusedKernel(Api api, Program program, std::shared_ptr<Workspaces> workspaces)
      : OrtNodeComputeInfo{.ort_version_supported = kProviderApiVersion},
        api(api),
        runner(std::move(program), std::move(workspaces)) {
    CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
      *state = nullptr;
      return nullptr;
    };
    ReleaseState = [](OrtNodeComputeInfo*, void*) {};
    Compute = [](OrtNodeComputeInfo* info, void*, OrtKernelContext* context) {
      FusedKernel& self = *static_cast<FusedKernel*>(info);
      return guarded(self.api, [&] { self.compute(context); });
    };
  }

  void compute(OrtKernelContext* context) {
    Few<Input, 16> inputs;
    for (std::size_t i = 0; i < runner.inputs(); ++i) {
      const TensorInfo info =
          api.info_of(*api.get<const OrtValue*>(api->KernelContext_GetInput, context, i));
      inputs.push_back({.data = info.data, .shape = info.shape});
    }
    const auto output = [this, context](std::size_t index, const Shape& shape) {
      const Integers sizes(shape.begin(), shape.end());
      return api.get<void*>(api->GetTensorMutableData,
                            api.get<OrtValue*>(api->KernelContext_GetOutput, context, index,
                                               sizes.data(), sizes.size()));
    };
    const auto on_threads = [this, context](const std::function<void()>& work) {
      run_on_session_threads(api, context, cores, work);
    };
    runner.run(
        {.inputs = {inputs.data(), inputs.size()}, .output = output, .on_threads = on_threads});
  }

  Api api;
  Runner runner;
  std::size_t cores = usable_cores();
};

std::vector<std::string> names_of(Api api, const std::vector<const OrtValueInfo*>& values) {
  std::vector<std::string> names;
  names.reserve(values.size());
  for (const OrtValueInfo* value : values) {
    names.emplace_back(api.get<const char*>(api->GetValueInfoName, value));
  }
  return names;
}

struct Provider : OrtEp {
  Provider(Api api, const OrtSessionOptions& given, bool several_graphs)
      : OrtEp{.ort_version_supported = kProviderApiVersion},
        api(api),
        options(api.get<OrtSessionOptions*>(api->CloneSessionOptions, &given),
                api->ReleaseSessionOptions),
        several_graphs(several_graphs) {
    GetName = [](const OrtEp*) noexcept { return kProviderName; };
    GetCapability = [](OrtEp* ep, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
      auto& self = *static_cast<Provider*>(ep);
      return guarded(self.api, [&] { self.claim(*graph, support); });
    };
    Compile = [](OrtEp* ep, const OrtGraph** graphs, const OrtNode** nodes, std::size_t count,
                 OrtNodeComputeInfo** infos, OrtNode**) noexcept {
      auto& self = *static_cast<Provider*>(ep);
      return guarded(self.api, [&] { self.compile({graphs, count}, nodes, infos); });
    };
    // By now the runtime has freed its copies of the weights, which glibc would keep for ever.
    OnRunStart = [](OrtEp* ep, const OrtRunOptions*) noexcept -> OrtStatus* {
      if (!static_cast<Provider*>(ep)->has_run.exchange(true)) malloc_trim(0);
      return nullptr;
    };
    ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** infos, std::size_t count) noexcept {
      for (OrtNodeComputeInfo* info : std::span(infos, count))
        delete static_cast<FusedKernel*>(info);
    };
  }

  [[nodiscard]] Graph read(const OrtGraph& handle) const {
    Graph graph(api, handle, *options);
    join_idioms(graph);
    return graph;
  }

  // Subgraphs come first, and the runtime may have only one graph to give. It also cannot give
  // the body of a SequenceMap. So a subgraph that another provider could run is left alone.
  [[nodiscard]] bool has_turn(const OrtGraph& handle, const Graph& graph) const {
    const bool is_free = several_graphs || !compiled;
    const auto needs = [&](const Node& node) { return must_take(graph, node); };
    if (std::ranges::none_of(graph.nodes, needs)) {
      return is_free && api.get<const OrtNode*>(api->Graph_GetParentNode, &handle) == nullptr;
    }
    if (is_free) return true;
    throw std::runtime_error(
        "bf16 nodes in several graphs of one model need ONNX Runtime 1.24.4 or later; upgrade it, "
        "or load the model with mezzo's `session`");
  }

  void claim(const OrtGraph& handle, OrtEpGraphSupportInfo* support) const {
    const Graph graph = read(handle);
    if (!has_turn(handle, graph)) return;
    const auto is_hidden = [&](Operand value) { return graph.is_hidden_constant(value); };
    for (const auto& region : find_regions(graph)) {
      std::vector<const OrtNode*> nodes;
      bool reads_hidden = false;
      for (const std::size_t id : region) {
        std::ranges::copy(graph.nodes[id].handles, std::back_inserter(nodes));
        reads_hidden |= std::ranges::any_of(graph.nodes[id].inputs, is_hidden);
      }
      const OrtNodeFusionOptions fusion = {.ort_version_supported = kProviderApiVersion,
                                           .drop_constant_initializers = !reads_hidden};
      api.check(api->GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(support, nodes.data(),
                                                                   nodes.size(), &fusion));
    }
  }

  void compile(std::span<const OrtGraph*> graphs, const OrtNode** nodes,
               OrtNodeComputeInfo** infos) {
    PackedWeights weights;
    std::vector<std::unique_ptr<FusedKernel>> regions;
    regions.reserve(graphs.size());
    for (std::size_t i = 0; i < graphs.size(); ++i) {
      regions.push_back(std::make_unique<FusedKernel>(
          api,
          translate(read(*graphs[i]), names_of(api, inputs_of(api, *nodes[i])),
                    names_of(api, outputs_of(api, *nodes[i])), weights),
          workspaces));
    }
    for (auto& region : regions) *infos++ = region.release();
    compiled = true;
  }

  Api api;
  std::unique_ptr<OrtSessionOptions, void (*)(OrtSessionOptions*)> options;
  std::shared_ptr<Workspaces> workspaces = std::make_shared<Workspaces>();
  bool several_graphs;
  bool compiled = false;
  std::atomic<bool> has_run = false;
};

struct Factory : OrtEpFactory {
  Factory(Api api, ProviderSupport support)
      : OrtEpFactory{.ort_version_supported = kProviderApiVersion}, api(api), support(support) {
    GetName = [](const OrtEpFactory*) noexcept { return kProviderName; };
    GetVendor = [](const OrtEpFactory*) noexcept { return "mezzo"; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return std::uint32_t{0}; };
    GetVersion = [](const OrtEpFactory*) noexcept { return MEZZO_VERSION; };
    GetSupportedDevices = find_cpu;
    CreateEp = create_provider;
    ReleaseEp = [](OrtEpFactory*, OrtEp* ep) noexcept { delete static_cast<Provider*>(ep); };
    IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
    // The runtime calls this one even if it is null.
    CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** none) noexcept -> OrtStatus* {
      *none = nullptr;
      return nullptr;
    };
  }

  static OrtStatus* find_cpu(OrtEpFactory* factory, const OrtHardwareDevice* const* devices,
                             std::size_t count, OrtEpDevice** found, std::size_t room,
                             std::size_t* found_count) noexcept {
    const Api api = static_cast<Factory*>(factory)->api;
    *found_count = 0;
    for (const OrtHardwareDevice* device : std::span(devices, count)) {
      if (room == 0 || api->HardwareDevice_Type(device) != OrtHardwareDeviceType_CPU) continue;
      *found_count = 1;
      return api->GetEpApi()->CreateEpDevice(factory, device, nullptr, nullptr, found);
    }
    return nullptr;
  }

  static OrtStatus* create_provider(OrtEpFactory* factory, const OrtHardwareDevice* const* /*cpu*/,
                                    const OrtKeyValuePairs* const* /*metadata*/,
                                    std::size_t /*devices*/, const OrtSessionOptions* options,
                                    const OrtLogger* /*logger*/, OrtEp** provider) noexcept {
    const auto& self = *static_cast<Factory*>(factory);
    return guarded(self.api, [&] {
      *provider =
          std::make_unique<Provider>(self.api, *options, self.support.several_graphs).release();
    });
  }

  Api api;
  ProviderSupport support;
};

}  // namespace
}  // namespace mezzo::provider

// NOLINTBEGIN(readability-identifier-naming): the runtime looks these names up.
extern "C" [[gnu::visibility("default")]] OrtStatus* CreateEpFactories(
    const char* /*name*/, const OrtApiBase* base, const OrtLogger* /*logger*/,
    OrtEpFactory** factories, std::size_t room, std::size_t* count) {
  using namespace mezzo;
  using namespace mezzo::provider;
  *count = 0;
  // Its first version has all that an error needs.
  return guarded({base->GetApi(1)}, [&] {
    const ProviderSupport support = provider_support(base->GetVersionString());
    if (room == 0) return;
    *factories = new Factory({base->GetApi(kProviderApiVersion)}, support);
    *count = 1;
  });
}

extern "C" [[gnu::visibility("default")]] OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<mezzo::provider::Factory*>(factory);
  return nullptr;
}
// NOLINTEND(readability-identifier-naming)
