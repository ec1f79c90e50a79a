// Streams, events, graphs and the log.

#include "device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <mutex>
#include <set>
#include <vector>

#include "kernels/cuda/step.h"

namespace mezzo::simulator {
namespace {

struct State {
  std::recursive_mutex mutex;
  std::atomic<bool> logging = false;
  std::vector<std::string> log;
  std::vector<Work> deferred;
  std::atomic<bool> in_capture = false;
  std::set<int64_t> capturing;  // The streams that have joined the capture.
  std::vector<std::vector<Work>> graphs;
};

State& state() {
  static State& only = *new State;  // Its tensors must not outlive Python.
  return only;
}

thread_local int64_t current_stream = 0;

void add_to_log(std::string line) {
  const std::scoped_lock lock(state().mutex);
  if (state().logging) state().log.push_back(std::move(line));
}

bool is_captured(int64_t stream) {
  if (!state().in_capture) return false;
  const std::scoped_lock lock(state().mutex);
  return state().capturing.contains(stream);
}

void wait_for_stream(int64_t waiter, int64_t other) {
  add_to_log("stream_wait");
  if (!is_captured(other)) return;
  TORCH_CHECK(waiter != 0, "simulated CUDA: the default stream cannot depend on a capturing one");
  const std::scoped_lock lock(state().mutex);
  state().capturing.insert(waiter);
}

int64_t new_stream() {
  static std::atomic<int64_t> count = 0;
  return ++count;
}

void begin_capture() {
  TORCH_CHECK(current_stream != 0, "simulated CUDA: the default stream cannot be captured");
  const std::scoped_lock lock(state().mutex);
  state().capturing = {current_stream};
  state().graphs.emplace_back();
  state().in_capture = true;
}

int64_t end_capture() {
  state().in_capture = false;
  return std::ssize(state().graphs) - 1;
}

void replay(int64_t graph) {
  note_launch([] { return "graph 0"; });
  for (const Work& work : state().graphs.at(graph)) work();
}

std::vector<std::string> exchange_log(bool logging) {
  const std::scoped_lock lock(state().mutex);
  state().logging = logging;
  return std::exchange(state().log, {});
}

c10::Stream stream_of(int64_t id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, 0), id);
}

// An event is the number of the stream on which it was recorded.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  // NOLINTBEGIN(readability-named-parameter, modernize-use-nodiscard)
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return {c10::kCUDA, 0}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const override { return stream_of(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream_of(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream_of(new_stream()); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream_of(std::exchange(current_stream, next.id()));
  }
  void* getStreamNativeHandle(c10::Stream stream) const override {
    return std::bit_cast<void*>(stream.id());
  }
  bool isStreamCapturing(const c10::Stream& stream) const override {
    return is_captured(stream.id());
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    *event = std::bit_cast<void*>(stream.id() + 1);
  }
  void block(void* event, const c10::Stream& stream) const override {
    wait_for_stream(stream.id(), std::bit_cast<int64_t>(event) - 1);
  }
  void synchronizeEvent(void*) const override { wait("event"); }
  void synchronizeStream(const c10::Stream&) const override { wait("stream"); }
  void synchronizeDevice(c10::DeviceIndex) const override { wait("device"); }
  // NOLINTEND(readability-named-parameter, modernize-use-nodiscard)
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK(!state().in_capture, "simulated CUDA: no memory can be pinned during a capture");
    return c10::GetDefaultCPUAllocator()->allocate(bytes);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

void note_launch(const std::function<std::string()>& describe) {
  if (state().logging) add_to_log("launch " + describe());
}

void wait(const std::string& cause) {
  TORCH_CHECK(!state().in_capture, "simulated CUDA: waiting (", cause,
              ") is not permitted during a capture");
  add_to_log("wait " + cause);
  const std::scoped_lock lock(state().mutex);
  for (const Work& copy : std::exchange(state().deferred, {})) copy();
}

void defer(Work copy) {
  const std::scoped_lock lock(state().mutex);
  state().deferred.push_back(std::move(copy));
}

bool is_capturing() {
  const bool captured = is_captured(current_stream);
  TORCH_CHECK(captured || !state().in_capture,
              "simulated CUDA: a launch on a stream outside the capture would be lost");
  return captured;
}

void record(Work work) {
  const std::scoped_lock lock(state().mutex);
  state().graphs.back().push_back(std::move(work));
}

}  // namespace mezzo::simulator

bool mezzo::kernels::cuda::is_capturing(void* stream) {
  return simulator::is_captured(std::bit_cast<int64_t>(stream));
}

// NOLINTBEGIN: torch's macros, and its names.
C10_REGISTER_GUARD_IMPL(CUDA, mezzo::simulator::Guard);

TORCH_LIBRARY_FRAGMENT(simulator, library) {
  using namespace mezzo::simulator;
  library.def("exchange_log", &exchange_log);
  library.def("new_stream", &new_stream);
  library.def("current_stream", [] { return current_stream; });
  library.def("set_stream", [](int64_t stream) { current_stream = stream; });
  library.def("wait_for_stream", &wait_for_stream);
  library.def("synchronize", [] { wait("device"); });
  library.def("is_capturing", [] { return is_captured(current_stream); });
  library.def("begin_capture", &begin_capture);
  library.def("end_capture", &end_capture);
  library.def("replay", &replay);
}

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex current_device() const override { return 0; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  DeviceIndex deviceCount() const override { return 1; }
  int getNumGPUs() const override { return 1; }
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    return detail::getDefaultCPUGenerator();
  }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  Allocator* getPinnedMemoryAllocator() const override {
    static mezzo::simulator::PinnedAllocator allocator;
    return &allocator;
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at
// NOLINTEND
