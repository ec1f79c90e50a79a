#include "torch/warnings.h"

#include <c10/util/Exception.h>

#include <atomic>

namespace mezzo {
namespace {

using Sink = void (*)(const std::string&);

std::atomic<Sink>& current_sink() {
  static std::atomic<Sink> sink = +[](const std::string& message) { TORCH_WARN(message); };
  return sink;
}

}  // namespace

void warn(const std::string& message) { current_sink().load()(message); }

void set_warning_sink(Sink sink) { current_sink() = sink; }

}  // namespace mezzo
