#pragma once

// A CUDA device inside a build of torch for the CPU.
//
// Its tensors carry CUDA's dispatch keys, so autograd's device thread, its checks of streams,
// CUDA's autocast lists and mezzo's CUDA branches all run as they do on a GPU. Its memory is the
// host's, and a launch runs at once, on the CPU's kernel for the op. simulated_cuda.py is the other
// half.

#include <functional>
#include <string>

namespace mezzo::simulator {

using Work = std::function<void()>;

// Logs a launch on the current stream. `describe` gives its name and what else the log shows.
void note_launch(const std::function<std::string()>& describe);

// Logs that the host waits for the device, and completes what `defer` was given.
void wait(const std::string& cause);

// For a copy to the host that does not block, and whose result only a wait guarantees.
void defer(Work copy);

// Whether the current stream is being captured. Throws if only another one is.
bool is_capturing();

// Adds to the graph that is being captured.
void record(Work work);

}  // namespace mezzo::simulator
