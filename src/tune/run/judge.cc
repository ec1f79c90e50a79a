#include "tune/run/judge.h"

#include <algorithm>
#include <cmath>
#include <format>

#include "core/op_table.h"
#include "onnx/rewrite/emulate.h"
#include "tune/data/feeds.h"
#include "tune/data/inputs.h"
#include "tune/metrics/distance.h"
#include "tune/run/providers.h"
#include "tune/run/runner.h"
#include "tune/run/session.h"
#include "tune/sums/narrow_sums.h"
#include "tune/sums/sites.h"

namespace mezzo::onnx {
namespace {

// The error of each tensor is measured on the first few samples, which is most of a probe's time.
constexpr std::size_t kSketchedSamples = 8;

// Sums in 16 bits take several times as long to emulate as the rest.
constexpr std::size_t kSamplesForNarrowSums = 2;
constexpr std::size_t kMostSumsBlamed = 5;

// The node that writes an output in 16 bits leaves the output's name to a cast.
const Observation* counterpart(const Observations& reference, const Graph& graph,
                               const Value& value) {
  if (const Observation* same = reference.find(value)) return same;
  for (const NodeId consumer : value.consumers) {
    const Node& node = graph.nodes[consumer];
    if (is_any_of(node, "Cast")) return reference.find(graph.values[node.outputs[0].value]);
  }
  return nullptr;
}

// A division by a number that has underflowed counts too.
bool breaks(const ProbeSite& site, const Observation& seen, const Observation* reference) {
  return overflows(seen.extent, site.dtype) ||
         (reference != nullptr && seen.extent.not_finite > reference->extent.not_finite);
}

// Adds a warning for the sums that it has to leave out.
std::vector<SumSite> sums_to_emulate(const Graph& graph, Target target, Verdict& verdict) {
  std::vector<SumSite> sums = find_narrow_sums(graph, target);
  const auto is_left_out = [](const SumSite& sum) { return !can_emulate_sums(*sum.node); };
  if (const auto first = std::ranges::find_if(sums, is_left_out); first != sums.end()) {
    verdict.warnings.push_back(std::format(
        R"(the {} target sums in 16 bits in the {} node "{}", which is emulated with sums in )"
        "fp32; to see the real error, use --provider",
        traits_of(target).name, short_op(*first->node), name_of(graph, *first->node)));
  }
  std::erase_if(sums, is_left_out);
  return sums;
}

void take_observations(const Graph& graph, const Sites& sites, Session& session,
                       const Observations& reference, Verdict& verdict) {
  for (std::size_t i = 0; i < sites.probes.size(); ++i) {
    const ProbeSite& site = sites.probes[i];
    Observation& seen = session.observations()[i];
    if (site.value == kNone && seen.visits == 0)
      verdict.verification.branches_not_run.push_back(graph.graphs[site.graph].path);
    if (site.value == kNone || seen.visits == 0) continue;
    const Value& value = graph.values[site.value];
    const Node& writer = graph.nodes[value.producer];
    if (!verdict.verification.first_overflow &&
        breaks(site, seen, counterpart(reference, graph, value))) {
      verdict.verification.first_overflow = name_of(graph, writer);
    }
    const KnownOp* op = find_op(writer.op);
    if (writer.role == Role::op && op != nullptr && !op->fixed)
      seen.writer = name_of(graph, writer);
    verdict.observations.add(value, std::move(seen));
  }
}

}  // namespace

Judge::Judge(Model original, JudgeOptions options)
    : options_(std::move(options)), progress_{.most_runs = options_.most_runs} {
  const Graph graph = index(original);
  scoring_.emplace(graph, options_.metrics, options_.tolerance);
  samples_ = options_.samples(inputs_of(graph));
  output_names_ = outputs_of(graph);
  options_.provider = short_provider_name(options_.provider);
  require_provider(load_runtime(options_.onnxruntime), options_.provider);
  const auto keep = [&](std::size_t, Outputs outputs) { expected_.push_back(std::move(outputs)); };
  reference_ = emulate_run(original, graph, Target::generic, samples_.size(), keep).observations;
}

Verdict Judge::judge(Model converted) {
  const Graph graph = index(converted);
  require_same_interface(samples_.front(), output_names_, inputs_of(graph), outputs_of(graph),
                         converted.name);
  if (!options_.provider.empty())
    return compare([&](const Listener& listener) { return real_run(converted, graph, listener); });
  Verdict verdict = compare([&](const Listener& listener) {
    return emulate_run(converted, graph, options_.target, samples_.size(), listener);
  });
  Verification& verification = verdict.verification;
  verification.target = traits_of(options_.target).name;
  const Graph observed = verdict.observations.with_shapes(graph);
  if (const Node* node = first_without_kernel(observed, options_.target)) {
    verification.no_kernel = name_of(observed, *node);
    verdict.excess = verification.error = HUGE_VAL;
  }
  return verdict;
}

NarrowSums Judge::try_narrow_sums(Model converted) {
  const Graph graph = index(converted);
  Verdict verdict = compare([&](const Listener& listener) {
    return emulate_run(converted, graph, Target::webgpu,
                       std::min(samples_.size(), kSamplesForNarrowSums), listener);
  });
  NarrowSums sums = {.error = verdict.verification.error};
  std::ranges::stable_sort(verdict.sum_errors, std::greater(), [](auto& sum) { return sum.first; });
  for (const auto& [error, node] : verdict.sum_errors) {
    // If no sum is past the tolerance by itself, the worst have added up.
    const bool fails = error > options_.tolerance.value_or(kDefaultTolerance);
    const bool adds = verdict.excess > 1 && sums.nodes.size() < kMostSumsBlamed &&
                      error > verdict.sum_errors.front().first / 2;
    if (fails || adds) sums.nodes.push_back(node);
  }
  return sums;
}

bool Judge::has_nothing_to_compare() const {
  return std::ranges::all_of(expected_, [](const Outputs& outputs) {
    return std::ranges::none_of(outputs,
                                [](const auto& output) { return has_numbers(output.second); });
  });
}

Verdict Judge::compare(const std::function<Verdict(const Listener&)>& run) {
  const auto excess = [&](const OutputError& output) {
    return excess_of(output, options_.tolerance);
  };
  std::vector<OutputError> worst;
  double squares = 0;
  Verdict verdict = run([&](std::size_t sample, const Outputs& outputs) {
    const std::vector<OutputError> errors = scoring_->score(expected_[sample], outputs);
    if (worst.empty()) worst = errors;
    for (std::size_t i = 0; i < errors.size(); ++i) {
      if (errors[i].error > worst[i].error) worst[i] = errors[i];
    }
    if (!errors.empty()) squares += std::pow(excess(std::ranges::max(errors, {}, excess)), 2);
  });
  Verification& verification = verdict.verification;
  verification.tolerance = options_.tolerance;
  verdict.typical_excess = std::sqrt(squares / static_cast<double>(verification.samples));
  if (worst.empty()) return verdict;
  for (OutputError& output : worst) {
    if (!output.tolerance) output.tolerance = options_.tolerance;
  }
  const OutputError deciding = std::ranges::max(worst, {}, excess);
  verdict.excess = excess(deciding);
  verification.error = deciding.error;
  verification.tolerance = deciding.tolerance;
  verification.outputs = std::move(worst);
  return verdict;
}

void Judge::run_samples(std::size_t count, const std::function<Outputs(std::size_t)>& run,
                        const Listener& listener) {
  ++progress_.run;
  progress_.samples = static_cast<std::int64_t>(count);
  for (std::size_t i = 0; i < count; ++i) {
    listener(i, run(i));
    progress_.sample = static_cast<std::int64_t>(i + 1);
    if (options_.progress) options_.progress(progress_);
  }
}

Verdict Judge::emulate_run(Model& model, const Graph& graph, Target target, std::size_t samples,
                           const Listener& listener) {
  Verdict verdict = {.verification = {.samples = static_cast<std::int64_t>(samples)}};
  const Interface interface(graph);
  std::vector<SumSite> sums = sums_to_emulate(graph, target, verdict);
  if (target == options_.target)
    std::ranges::copy(find_narrow_formulas(graph, target), std::back_inserter(sums));
  for (const SumSite& sum : sums) verdict.sum_errors.emplace_back(0, name_of(graph, *sum.node));
  const Sites sites = emulate(model, graph, std::move(sums));
  const auto session = in_runtime("load", model.name, [&] {
    return std::make_unique<Session>(model, sites, options_.onnxruntime);
  });
  const auto run = [&](std::size_t i) {
    auto results = in_runtime(std::format("run sample {} through", i + 1), model.name, [&] {
      return session->run(samples_[i], interface.inputs, i < kSketchedSamples);
    });
    Outputs outputs;
    for (std::size_t k = 0; k < interface.outputs.size(); ++k)
      outputs[interface.outputs[k]] = std::move(results.at(k));
    return outputs;
  };
  run_samples(samples, run, listener);
  take_observations(graph, sites, *session, reference_, verdict);
  for (std::size_t i = 0; i < sites.sums.size(); ++i)
    verdict.sum_errors[i].first = session->sum_errors()[i];
  return verdict;
}

Verdict Judge::real_run(Model& model, const Graph& graph, const Listener& listener) {
  const Interface interface(graph);
  seed_random_ops(graph);
  Runner runner(load_runtime(options_.onnxruntime), interface, samples_);
  runner.open(std::move(model), {.provider = options_.provider});
  run_samples(samples_.size(), [&](std::size_t i) { return runner.results(i); }, listener);
  return {.verification = {.samples = std::ssize(samples_), .provider = options_.provider}};
}

}  // namespace mezzo::onnx
