#pragma once

// A model as it is, in a real provider with all of the runtime's optimisations.

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "onnx/graph/graph.h"
#include "tune/data/samples.h"
#include "tune/run/running.h"

namespace mezzo::onnx {

struct Interface {
  explicit Interface(const Graph& graph);

  std::vector<Input> inputs;
  std::map<std::string, std::int32_t> narrow_inputs;  // Samples have them in fp32.
  std::vector<std::string> outputs;
};

struct RunnerOptions {
  std::string provider;        // Its short name. With "mezzo", a model without bf16 gets the CPU's.
  int threads = 0;             // The runtime's default.
  std::filesystem::path file;  // If the model is just as it was loaded from there.
};

// Finds out before any work that a provider is missing. An empty name is none.
void require_provider(const Runtime& runtime, const std::string& provider);

// Throws InputError, which names the model.
class Runner {
 public:
  // Refers to `runtime` and `interface`.
  Runner(const Runtime& runtime, const Interface& interface, std::span<const Sample> samples);

  // Returns warnings.
  std::vector<std::string> open(Model model, const RunnerOptions& options);

  // `sample` wraps around.
  std::vector<Owned<OrtValue>> run(std::size_t sample);
  Outputs results(std::size_t sample);

 private:
  const Runtime& runtime_;
  const Interface& interface_;
  std::vector<Feed> feeds_;
  std::string name_;
  Owned<OrtSession> session_ = {nullptr, nullptr};
};

}  // namespace mezzo::onnx
