// Simulates a machine that runs out of memory for tensors at a chosen moment.

#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <cstdint>

namespace {

struct FailingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK_WITH(OutOfMemoryError, bytes == 0 || --left != 0, "simulated: out of memory");
    return stock->allocate(bytes);
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return stock->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  c10::Allocator* stock = nullptr;
  std::atomic<std::int64_t> left = 0;
};

FailingAllocator& allocator() {
  static FailingAllocator& instance = *new FailingAllocator;  // Tensors outlive static objects.
  return instance;
}

}  // namespace

// The allocation of that number, counted from 1, will fail.
extern "C" void fail_allocation(std::int64_t number) {
  allocator().stock = c10::GetCPUAllocator();
  allocator().left = number;
  c10::SetCPUAllocator(&allocator());
}

// Returns whether it has failed.
extern "C" bool stop_failing() {
  c10::SetCPUAllocator(allocator().stock);
  return allocator().left.exchange(0) <= 0;
}
