#include "torch/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <exception>
#include <fstream>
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

bool is_limited(int resource) {
  rlimit limit = {};
  return getrlimit(resource, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY;
}

bool overcommit_is_strict() { return std::ifstream("/proc/sys/vm/overcommit_memory").get() == '2'; }

// Note [The cache under a limit]
// Where mapped memory is rationed, what the cache keeps is taken from the rest of the program, such
// as numpy, which cannot ask for it back. So the cache is off there. Nothing announces a new limit,
// and a step that repeats should make no system call. The cache therefore looks again only when it
// comes to keep more idle memory than before, and when an allocation fails.
bool memory_is_rationed() {
  static const bool strict = overcommit_is_strict();
  return strict || is_limited(RLIMIT_AS) || is_limited(RLIMIT_DATA);
}

class CachingAllocator final : public c10::Allocator {
 public:
  static CachingAllocator& instance() {
    // Never destroyed: tensors outlive static objects.
    static CachingAllocator& allocator = *new CachingAllocator;
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* block = bytes >= kSmallest && on_ ? take(bytes) : nullptr;
    if (block == nullptr) return allocate_from_stock(bytes);
    c10::profiledCPUMemoryReporter().New(block, bytes);
    return {block, block, &deallocate, c10::Device(c10::kCPU)};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &deallocate; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void start() {
    if (on_ || disabled_ || memory_is_rationed()) return;
    const std::scoped_lock lock(mutex_);
    on_ = !disabled_;
    if (on_ && c10::GetCPUAllocator() == stock_) c10::SetCPUAllocator(this);
  }

  void release() {
    const std::scoped_lock lock(mutex_);
    empty(/*stays_on=*/on_ && !memory_is_rationed());
  }

  void disable() {
    const std::scoped_lock lock(mutex_);
    disabled_ = true;
    empty(/*stays_on=*/false);
  }

  [[nodiscard]] bool is_disabled() const { return disabled_; }

  size_t bytes_in_use() {
    const std::scoped_lock lock(mutex_);
    return arena_.bytes_in_use();
  }

 private:
  // A request beyond the machine's memory is left to PyTorch, whose error says so.
  CachingAllocator() : arena_(physical_memory()) {
    pthread_atfork(&before_fork, &after_fork_in_parent, &after_fork_in_child);
  }

  // A child must not inherit the lock from a thread that it does not have.
  static void before_fork() {
    instance().mutex_.lock();
    instance().arena_.before_fork();
  }

  static void after_fork_in_parent() {
    instance().arena_.after_fork_in_parent();
    instance().mutex_.unlock();
  }

  // Most children only load data. One that runs a model starts a cache of its own.
  static void after_fork_in_child() {
    instance().empty(/*stays_on=*/false);
    instance().mutex_.unlock();
  }

  // The caller has the lock.
  void empty(bool stays_on) {
    on_ = stays_on;
    arena_.release();
    most_idle_ = 0;
  }

  void* take(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    return arena_.allocate(bytes);
  }

  // What the cache keeps may be all that is missing.
  c10::DataPtr allocate_from_stock(size_t bytes) {
    try {
      return stock_->allocate(bytes);
    } catch (const std::exception&) {
      release();
    }
    return stock_->allocate(bytes);
  }

  bool owns(const void* block) {
    const std::scoped_lock lock(mutex_);
    return arena_.owns(block);
  }

  void put_back(void* block) {
    const std::scoped_lock lock(mutex_);
    arena_.deallocate(block, /*keeps=*/on_);
    if (arena_.bytes_idle() > most_idle_) {
      most_idle_ = arena_.bytes_idle();
      if (memory_is_rationed()) empty(/*stays_on=*/false);
    }
  }

  // A raw block may be PyTorch's own, even from before the cache was installed.
  static void deallocate(void* block) {
    CachingAllocator& self = instance();
    if (!self.owns(block)) {
      self.stock_->raw_deallocate(block);
      return;
    }
    c10::profiledCPUMemoryReporter().Delete(block);
    self.put_back(block);
  }

  c10::Allocator* stock_ = c10::GetDefaultCPUAllocator();
  std::atomic<bool> on_ = false;
  std::atomic<bool> disabled_ = false;
  std::mutex mutex_;
  Arena arena_;
  size_t most_idle_ = 0;  // See Note [The cache under a limit].
};

}  // namespace

void install() { CachingAllocator::instance().start(); }

void trim_heap() {
#ifdef __GLIBC__
  if (!CachingAllocator::instance().is_disabled()) malloc_trim(0);
#endif
}

size_t bytes_in_use() { return CachingAllocator::instance().bytes_in_use(); }

void release() { CachingAllocator::instance().release(); }

void disable() { CachingAllocator::instance().disable(); }

}  // namespace mezzo::allocator
