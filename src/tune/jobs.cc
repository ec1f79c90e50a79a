#include "tune/jobs.h"

#include <algorithm>
#include <cmath>
#include <format>

#include "core/formats.h"
#include "onnx/graph/casts.h"
#include "onnx/graph/prepare.h"
#include "onnx/io/weights.h"
#include "onnx/plan/constraints.h"
#include "onnx/rewrite/opset.h"
#include "onnx/rewrite/restore.h"
#include "onnx/rewrite/rewrite.h"
#include "report/document.h"
#include "tune/cautions.h"
#include "tune/data/feeds.h"
#include "tune/describe.h"
#include "tune/search/tuning.h"

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;

void require_tolerance(double tolerance) {
  if (std::isnan(tolerance) || tolerance < 0) {
    throw InputError(
        std::format("the tolerance is {}; give a relative error such as 0.01", tolerance));
  }
}

SampleSource source_of(const fs::path& data, SampleSource samples) {
  if (samples || data.empty()) return samples;
  return [data](std::span<const Input> inputs) { return read_samples(data, inputs); };
}

void require_apart(const fs::path& output, std::span<const fs::path> files, std::string_view what) {
  for (const fs::path& file : files) {
    if (file.empty() ||
        fs::weakly_canonical(fs::absolute(output)) != fs::weakly_canonical(fs::absolute(file)))
      continue;
    throw InputError(std::format("{} would replace {}; give it another name", what, file.string()));
  }
}

// Finds out before the work, which can be long, that a file cannot be written.
void require_writable_report(const fs::path& report, std::span<const fs::path> other_files) {
  if (report.empty()) return;
  require_report_extension(report);
  require_apart(report, other_files, "the report");
  const Draft trial(report);
}

void require_writable_model(const fs::path& output, const Model& model) {
  require_apart(output, std::span(model.files).subspan(model.files.empty() ? 0 : 1), "the output");
  if (!fs::exists(output) || fs::is_regular_file(output) || fs::is_directory(output))
    const Draft trial(output);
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

void use_observed_shapes(Graph& graph, const Observations& observations) {
  for (Value& value : graph.values) {
    if (const Observation* seen = observations.find(value)) value.shape = seen->shape;
  }
}

[[noreturn]] void give_up(Report report, const ConvertOptions& options) {
  const std::string message = std::format(
      "no plan with 16 bits keeps {} within {:g}; the closest has an error of {:.3g}. Raise the "
      "tolerance{}",
      report.model, options.tolerance.value_or(0),
      report.verification.value_or(Verification()).error,
      options.low_io.empty() ? "" : ", or keep the inputs and outputs in fp32");
  if (!options.report.empty()) report.save(options.report);
  throw ToleranceError(message, std::move(report));
}

}  // namespace

Report convert(Model& model, const ConvertOptions& options, SampleSource samples) {
  samples = source_of(options.data, std::move(samples));
  require_16_bits(options.dtype);
  require_tolerance(options.tolerance.value_or(0));
  if (options.tolerance && !samples)
    throw InputError("a tolerance needs data to measure the error on; give both");
  normalize(model);
  std::optional<Model> original = samples ? std::optional(Model(model)) : std::nullopt;
  auto [graph, constraints] = survey(model, options);
  Report report = {.model = model.name, .warnings = model.warnings};
  std::ranges::copy(constraints.warnings, std::back_inserter(report.warnings));
  Tuned tuned;
  Evidence evidence = {.plan = &tuned.plan, .extents = &constraints.extents};
  std::optional<Judge> judge;
  if (original) {
    judge.emplace(std::move(*original),
                  JudgeOptions{.samples = samples,
                               .onnxruntime = options.onnxruntime,
                               .progress = options.progress,
                               .most_runs = options.tolerance ? kMostRuns : 2});
    caution_about_samples(*judge, report);
    use_observed_shapes(graph, judge->reference());
    tuned = tune(model, graph, constraints, *judge, options.tolerance);
    report.verification = tuned.verdict.verification;
    evidence.reference = &judge->reference();
    evidence.converted = &tuned.verdict.observations;
  } else {
    tuned.plan = make_plan(graph, constraints);
  }
  describe(graph, evidence, report);
  caution_about_plan(graph, tuned.plan, options.target, report);

  Conversion& conversion = report.conversion.emplace(sum_up(graph, tuned.plan));
  conversion.target = options.target == Target::cpu ? "cpu" : "generic";
  conversion.runs = judge ? judge->runs() : 0;
  conversion.casts = rewrite(model, graph, tuned.plan);
  if (judge || std::ranges::count(tuned.plan.low_values, true) > 0)
    set_converted(model, options.dtype);
  check_result(model);
  conversion.bytes_before = static_cast<std::int64_t>(model.size);
  if (!report.passed()) {
    conversion.bytes_after = static_cast<std::int64_t>(serialized_size(model));
    give_up(std::move(report), options);
  }
  return report;
}

Report convert_to_file(Model model, const fs::path& output, const ConvertOptions& options,
                       SampleSource samples) {
  std::vector<fs::path> files = model.files;
  files.push_back(output);
  require_writable_report(options.report, files);
  if (!output.empty()) {
    require_apart(output, {&options.data, 1}, "the output");
    require_writable_model(output, model);
  }
  Report report = convert(model, options, std::move(samples));
  std::optional<ModelDraft> draft;
  if (!output.empty()) draft.emplace(model, output);
  if (report.conversion)
    report.conversion->bytes_after =
        static_cast<std::int64_t>(draft ? draft->size() : serialized_size(model));
  std::optional<Draft> page;
  if (!options.report.empty())
    page.emplace(options.report).write(report_document(report, options.report));
  if (draft) draft->commit();
  if (page) page->commit();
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
  require_tolerance(options.tolerance);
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
  Judge judge(std::move(original), {.samples = samples ? samples : synthetic,
                                    .onnxruntime = options.onnxruntime,
                                    .progress = options.progress});
  const Verdict verdict = judge.judge(converted);
  Report report = {.model = converted.name, .warnings = converted.warnings};
  caution_about_samples(judge, report);
  Verification& verification = report.verification.emplace(verdict.verification);
  verification.synthetic = !samples;
  verification.tolerance = options.tolerance;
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
