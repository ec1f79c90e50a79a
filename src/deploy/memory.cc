#include "deploy/memory.h"

#include <dlfcn.h>
#include <malloc.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <string>

namespace mezzo::onnx {

Memory memory_now() {
  malloc_trim(0);
  // The program may have brought mimalloc, which keeps what is freed for a while.
  if (void* collect = dlsym(RTLD_DEFAULT, "mi_collect"))
    reinterpret_cast<void (*)(bool)>(collect)(true);
  Memory kilobytes;
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (word == "VmRSS:") status >> kilobytes.resident;
    if (word == "VmHWM:") status >> kilobytes.peak;
  }
  return {.resident = kilobytes.resident * 1024, .peak = kilobytes.peak * 1024};
}

std::optional<Memory> in_own_process(const std::function<Memory()>& work) {
  std::array<int, 2> ends = {};
  if (pipe(ends.data()) != 0) return std::nullopt;
  Memory memory;
  const pid_t child = fork();
  if (child == 0) {
    try {
      memory = work();
      _exit(write(ends[1], &memory, sizeof(memory)) == sizeof(memory) ? 0 : 1);
    } catch (...) {
      _exit(1);
    }
  }
  close(ends[1]);
  const bool answered = read(ends[0], &memory, sizeof(memory)) == sizeof(memory);
  close(ends[0]);
  if (child > 0) waitpid(child, nullptr, 0);
  return answered ? std::optional(memory) : std::nullopt;
}

}  // namespace mezzo::onnx
