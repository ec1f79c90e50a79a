#include "torch/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <mutex>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "core/arena.h"

namespace mezzo::allocator {
namespace {

// malloc serves smaller blocks well.
constexpr size_t kSmallest = size_t{1} << 16;

size_t physical_memory() {
  return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

// Under `ulimit -v`, reserved addresses would be taken from the rest of the program.
bool addresses_are_limited() {
  rlimit limit = {};
  return getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY;
}

class CachingAllocator final : public c10::Allocator {
 public:
  static CachingAllocator& instance() {
    // Never destroyed: tensors outlive static objects.
    static CachingAllocator& allocator = *new CachingAllocator;
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* block = bytes >= kSmallest && enabled_ ? take(bytes) : nullptr;
    if (block == nullptr) return stock_->allocate(bytes);
    c10::profiledCPUMemoryReporter().New(block, bytes);
    return {block, block, &deallocate, c10::Device(c10::kCPU)};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &deallocate; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void release() {
    const std::scoped_lock lock(mutex_);
    arena_.release();
  }

  void disable() { enabled_ = false; }
  [[nodiscard]] bool enabled() const { return enabled_; }

  size_t bytes_in_use() {
    const std::scoped_lock lock(mutex_);
    return arena_.bytes_in_use();
  }

 private:
  // A request beyond the machine's memory is left to PyTorch, whose error says so.
  CachingAllocator() : arena_(addresses_are_limited() ? 0 : physical_memory()) {
    // A data loader's worker must not inherit the lock from a thread that it does not have.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  void* take(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    return arena_.allocate(bytes);
  }

  // A raw block may be PyTorch's own, even from before the cache was installed.
  static void deallocate(void* block) {
    CachingAllocator& self = instance();
    if (!self.arena_.owns(block)) {
      self.stock_->raw_deallocate(block);
      return;
    }
    c10::profiledCPUMemoryReporter().Delete(block);
    const std::scoped_lock lock(self.mutex_);
    self.arena_.deallocate(block, /*keeps=*/self.enabled_);
  }

  c10::Allocator* stock_ = c10::GetDefaultCPUAllocator();
  std::atomic<bool> enabled_ = true;
  std::mutex mutex_;
  Arena arena_;
};

}  // namespace

void install() {
  static std::once_flag once;
  std::call_once(once, [] {
    CachingAllocator& cache = CachingAllocator::instance();
    if (cache.enabled() && c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) {
      c10::SetCPUAllocator(&cache);
    }
  });
}

void trim_heap() {
#ifdef __GLIBC__
  if (CachingAllocator::instance().enabled()) malloc_trim(0);
#endif
}

size_t bytes_in_use() { return CachingAllocator::instance().bytes_in_use(); }

void release() { CachingAllocator::instance().release(); }

void disable() {
  CachingAllocator::instance().disable();
  release();
}

}  // namespace mezzo::allocator
