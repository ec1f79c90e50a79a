#include "tune/run/runner.h"

#include <format>

#include "onnx/io/elements.h"
#include "onnx/io/weights.h"
#include "onnx/rewrite/provider_fallback.h"
#include "provider/contract.h"
#include "tune/data/cast_array.h"
#include "tune/data/inputs.h"
#include "tune/run/plugin.h"
#include "tune/run/providers.h"
#include "tune/run/values.h"

namespace mezzo::onnx {

namespace {

bool is_own(const std::string& provider) { return provider == short_provider_name(kProviderName); }

}  // namespace

void require_provider(const Runtime& runtime, const std::string& provider) {
  if (!provider.empty() && !is_own(provider))
    add_provider(runtime, *quiet_options(runtime), provider);
}

Interface::Interface(const Graph& graph) : inputs(inputs_of(graph)), outputs(outputs_of(graph)) {
  for (const Node& node : graph.nodes) {
    if (node.role != Role::input) continue;
    const Value& value = graph.values[node.outputs[0].value];
    if (has_16_bits(value.type)) narrow_inputs[value.name] = value.type;
  }
}

Runner::Runner(const Runtime& runtime, const Interface& interface, std::span<const Sample> samples)
    : runtime_(runtime), interface_(interface) {
  for (Sample sample : samples) {
    for (auto& [name, arrays] : sample) {
      if (!interface.narrow_inputs.contains(name)) continue;
      for (Array& array : arrays) array = cast_array(array, interface.narrow_inputs.at(name));
    }
    feeds_.emplace_back(runtime, sample, interface.inputs);
  }
}

std::vector<std::string> Runner::open(Model model, const RunnerOptions& options) {
  const bool own = is_own(options.provider);
  name_ = own ? model.name : std::format("{} in its {} provider", model.name, options.provider);
  const auto settings = quiet_options(runtime_);
  runtime_.check(runtime_.api->SetIntraOpNumThreads(settings.get(), options.threads));
  if (!own) add_provider(runtime_, *settings, options.provider);
  session_ = in_runtime("load", name_, [&] {
    if (own && has_bf16(model)) return open_with_plugin(runtime_, model, *settings);
    return options.file.empty() ? open_session(runtime_, model, *settings)
                                : open_session(runtime_, options.file, *settings);
  });
  return model.warnings;
}

std::vector<Owned<OrtValue>> Runner::run(std::size_t sample) {
  return in_runtime("run", name_, [&] {
    return run_session(runtime_, *session_, feeds_[sample % feeds_.size()], interface_.outputs);
  });
}

Outputs Runner::results(std::size_t sample) {
  Outputs named;
  const auto values = run(sample);
  for (std::size_t i = 0; i < values.size(); ++i) {
    for (Array& array : named[interface_.outputs[i]] = to_arrays(runtime_, *values[i])) {
      if (has_16_bits(array.type)) array = cast_array(array, element::kFloat);
    }
  }
  return named;
}

}  // namespace mezzo::onnx
