#include "tune/jobs.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <format>

#include "core/formats.h"
#include "onnx/graph/casts.h"
#include "onnx/graph/prepare.h"
#include "onnx/io/weights.h"
#include "onnx/plan/constraints.h"
#include "onnx/rewrite/opset.h"
#include "onnx/rewrite/provider_fallback.h"
#include "onnx/rewrite/restore.h"
#include "onnx/rewrite/rewrite.h"
#include "tune/cautions.h"
#include "tune/data/feeds.h"
#include "tune/describe.h"
#include "tune/outputs.h"
#include "tune/search/node_names.h"
#include "tune/search/tuning.h"
#include "tune/sums/sites.h"

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;

SampleSource source_of(const fs::path& data, SampleSource samples) {
  if (samples || data.empty()) return samples;
  return [data](std::span<const Input> inputs) { return read_samples(data, inputs); };
}

std::pair<Graph, Constraints> survey(Model& model, const ConvertOptions& options) {
  Graph graph = simplify_casts(model);
  Constraints constraints = find_constraints(model, graph, options);
  if (constraints.wanted_opset > opset_of(model) && raise_opset(model, constraints.wanted_opset)) {
    graph = simplify_casts(model);
    constraints = find_constraints(model, graph, options);
  }
  return {std::move(graph), std::move(constraints)};
}

// A metric's own tolerance asks for a search too.
std::optional<double> tolerance_of(const ConvertOptions& options) {
  const auto has_own = [](const Metric& metric) { return metric.tolerance.has_value(); };
  if (options.tolerance || std::ranges::none_of(options.metrics, has_own)) return options.tolerance;
  return kDefaultTolerance;
}

void require_consistent(const ConvertOptions& options, bool has_data) {
  require_16_bits(options.dtype);
  if (options.target == Target::plugin && options.dtype != Dtype::bf16)
    throw InputError("the plugin target computes in bf16; give that as the dtype");
  require_valid(options.metrics, options.tolerance);
  for (const auto& [given, what] : {std::pair(options.tolerance.has_value(), "tolerance"),
                                    std::pair(!options.metrics.empty(), "metric"),
                                    std::pair(!options.provider.empty(), "provider")}) {
    if (given && !has_data)
      throw InputError(std::format("a {} needs data to measure the error on; give both", what));
  }
  if (!options.time_limit) return;
  if (std::isnan(*options.time_limit) || *options.time_limit <= 0) {
    throw InputError(std::format("the time limit is {}; give a positive number of seconds",
                                 *options.time_limit));
  }
  if (!tolerance_of(options))
    throw InputError("a time limit is for the search; give data and a tolerance too");
}

std::optional<Deadline> deadline_of(const ConvertOptions& options) {
  if (!options.time_limit) return std::nullopt;
  return std::chrono::steady_clock::now() + std::chrono::duration<double>(*options.time_limit);
}

std::vector<std::string> moved_by_data(const Graph& graph, const Pins& before, const Pins& after) {
  const std::vector<std::string> names = distinct_names(graph);
  std::vector<std::string> moved;
  for (const auto& [id, pin] : after) {
    if (pin.type > (before.contains(id) ? before.at(id).type : NodeType::low))
      moved.push_back(names[id]);
  }
  return moved;
}

[[noreturn]] void give_up(Report report, const ConvertOptions& options, bool out_of_time) {
  const Verification verification = report.verification.value_or(Verification());
  const std::string message = std::format(
      "no plan with 16 bits {} {} within {:g}; the closest has an error of {:.3g}. Raise the {}{}",
      out_of_time ? "was found in time that keeps" : "keeps", report.model,
      verification.tolerance.value_or(0), verification.error,
      out_of_time ? "time limit or the tolerance" : "tolerance, or keep this model in fp32",
      options.low_io.empty() ? "" : ", or keep the inputs and outputs in fp32");
  if (!options.report.empty()) report.save(options.report);
  throw ToleranceError(message, std::move(report));
}

// Returns the plan, and fills in the report but for what rewriting tells.
Tuned plan_with_data(const Model& model, const Graph& graph, const Constraints& constraints,
                     const Pins& pins, Judge& judge, std::optional<Deadline> deadline,
                     Report& report) {
  caution_about_samples(judge, report);
  Tuned tuned = tune(model, graph, constraints, pins, judge, deadline);
  std::ranges::copy(tuned.verdict.warnings, std::back_inserter(report.warnings));
  report.verification = tuned.verdict.verification;
  describe(graph,
           {.plan = &tuned.plan,
            .extents = &constraints.extents,
            .reference = &judge.reference(),
            .converted = &tuned.verdict.observations},
           report);
  Conversion& conversion = report.conversion.emplace(
      sum_up(judge.reference().with_shapes(graph), tuned.plan, constraints.target));
  conversion.runs = judge.runs();
  conversion.moved = moved_by_data(graph, pins, tuned.pins);
  return tuned;
}

// The nodes that this restores were planned and verified with 16 bits, and only gain digits.
void fit_for_plugin(Model& model, Report& report) {
  const auto restored =
      fit_to_provider(model, {.computes = provider_computes, .several_graphs = true});
  for (NodeReport& node : report.nodes) {
    if (!restored.contains({node.graph, node.name})) continue;
    node.dtype = Dtype::fp32;
    node.reason = "mezzo's provider leaves it to the CPU provider, which has no bf16 kernel for it";
  }
}

Target target_for(const Model& converted, const VerifyOptions& options) {
  if (options.target) return *options.target;
  return parse_target(target_of(converted).value_or("generic"),
                      std::format("the metadata mezzo.target of {}", converted.name));
}

}  // namespace

Report convert(Model& model, const ConvertOptions& options, SampleSource samples) {
  const auto deadline = deadline_of(options);
  samples = source_of(options.data, std::move(samples));
  require_consistent(options, samples != nullptr);
  normalize(model);
  std::optional<Model> original = samples ? std::optional(Model(model)) : std::nullopt;
  const auto [graph, constraints] = survey(model, options);
  Report report = {.model = model.name, .warnings = model.warnings};
  std::ranges::copy(constraints.warnings, std::back_inserter(report.warnings));
  Tuned tuned = {.pins = pins_of(options.policy, graph, report.warnings)};
  if (original) {
    Judge judge(std::move(*original), {.samples = samples,
                                       .metrics = options.metrics,
                                       .tolerance = tolerance_of(options),
                                       .target = options.target,
                                       .provider = options.provider,
                                       .onnxruntime = options.onnxruntime,
                                       .progress = options.progress,
                                       .most_runs = tolerance_of(options) ? kMostRuns : 2});
    tuned = plan_with_data(model, graph, constraints, tuned.pins, judge, deadline, report);
  } else {
    tuned.plan = make_plan(graph, constraints, tuned.pins);
    describe(graph, {.plan = &tuned.plan, .extents = &constraints.extents}, report);
    report.conversion = sum_up(graph, tuned.plan, options.target);
  }
  report.policy = with_pins(options.policy, graph, tuned.pins);
  caution_about_plan(graph, tuned.plan, options.target, report);
  caution_about_target(model, graph, options, report);

  Conversion& conversion = *report.conversion;  // NOLINT(bugprone-unchecked-optional-access)
  conversion.target = traits_of(options.target).name;
  conversion.casts = rewrite(model, graph, tuned.plan);
  if (options.target == Target::plugin) fit_for_plugin(model, report);
  if (options.target != Target::generic) {
    set_converted(model, options.dtype, conversion.target);
  } else if (!tuned.pins.empty() || std::ranges::count(tuned.plan.low_values, true) > 0) {
    set_converted(model, options.dtype, std::nullopt);
  }
  check_result(model);
  conversion.bytes_before = static_cast<std::int64_t>(model.size);
  if (!report.passed()) {
    conversion.bytes_after = static_cast<std::int64_t>(serialized_size(model));
    give_up(std::move(report), options, tuned.out_of_time);
  }
  return report;
}

Report convert_to_file(Model model, const fs::path& output, const ConvertOptions& options,
                       SampleSource samples) {
  require_writable(model, output, options);
  Report report = convert(model, options, std::move(samples));
  Drafts drafts;
  drafts.add_conversion(model, output, options, report);
  drafts.commit();
  return report;
}

void restore_to_file(Model& model, const fs::path& output) {
  if (output.empty()) throw InputError("the output's path is empty");
  require_writable_model(output, model);
  restore(model);
  ModelDraft(model, output).commit();
}

Report verify(Model original, Model converted, const VerifyOptions& options, SampleSource samples) {
  samples = source_of(options.data, std::move(samples));
  require_valid(options.metrics, options.tolerance);
  if (samples && (!options.shapes.empty() || !options.values.empty())) {
    throw InputError("shapes and values are for synthetic inputs; with data, leave them out");
  }
  for (const Model* model : {&original, &converted})
    require_writable_report(options.report, model->files);
  normalize(original);
  normalize(converted);
  const Graph graph = index(converted);
  const auto synthetic = [&](std::span<const Input> inputs) {
    return synthetic_samples(inputs, options.shapes, options.values);
  };
  const Target target = target_for(converted, options);
  const bool tries_sums = target == Target::generic && options.provider.empty() &&
                          !find_narrow_sums(graph, Target::webgpu).empty();
  Judge judge(std::move(original), {.samples = samples ? samples : synthetic,
                                    .metrics = options.metrics,
                                    .tolerance = options.tolerance,
                                    .target = target,
                                    .provider = options.provider,
                                    .onnxruntime = options.onnxruntime,
                                    .progress = options.progress,
                                    .most_runs = tries_sums ? 3 : 2});
  const Verdict verdict = judge.judge(converted);
  Report report = {.model = converted.name, .warnings = converted.warnings};
  std::ranges::copy(verdict.warnings, std::back_inserter(report.warnings));
  caution_about_samples(judge, report);
  Verification& verification = report.verification.emplace(verdict.verification);
  verification.synthetic = !samples;
  if (tries_sums) verification.narrow_sums = judge.try_narrow_sums(converted);
  const Extents extents = extents_of(converted, graph);
  describe(
      graph,
      {.extents = &extents, .reference = &judge.reference(), .converted = &verdict.observations},
      report);
  if (!options.report.empty()) report.save(options.report);
  return report;
}

Report convert_file(const fs::path& input, const fs::path& output, const ConvertOptions& options) {
  if (output.empty()) throw InputError("the output's path is empty");
  return convert_to_file(load_model(input), output, options);
}

Report plan(const fs::path& input, const ConvertOptions& options) {
  return convert_to_file(load_model(input), {}, options);
}

Report verify(const fs::path& original, const fs::path& converted, const VerifyOptions& options) {
  Model first = load_model(original);
  return verify(std::move(first), load_model(converted), options);
}

std::vector<std::string> restore_file(const fs::path& input, const fs::path& output) {
  Model model = load_model(input);
  restore_to_file(model, output);
  return model.warnings;
}

}  // namespace mezzo::onnx
