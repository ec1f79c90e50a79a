#include "tune/cautions.h"

#include <algorithm>
#include <format>

#include "core/formats.h"
#include "onnx/plan/sums.h"
#include "onnx/plan/targets.h"
#include "tune/run/providers.h"
#include "tune/sums/sites.h"

namespace mezzo::onnx {
namespace {

// That provider is where most people first try a model.
void caution_about_the_cpu(const Graph& graph, const Plan& plan, Report& report) {
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    if (!plan.nodes[id].low || support_of(Target::cpu, graph, node, plan.dtype) == Support::runs)
      continue;
    report.warnings.push_back(std::format(
        R"(ONNX Runtime's CPU provider fails on the {} node "{}" in fp16; to run it there, )"
        "convert for the cpu target",
        short_op(node), name_of(graph, node)));
    return;
  }
}

}  // namespace

void caution_about_plan(const Graph& graph, const Plan& plan, Target target, Report& report) {
  const auto has = [&](Dtype dtype) {
    return std::ranges::count(report.tensors, dtype, &TensorReport::dtype) > 0;
  };
  const auto reads_low = [](const NodePlan& node) {
    return std::ranges::count(node.reads, std::optional(true)) > 0;
  };
  const Dtype other = plan.dtype == Dtype::fp16 ? Dtype::bf16 : Dtype::fp16;
  if (has(other)) {
    report.warnings.push_back(std::format(
        "its {} tensors stay so; to change those, restore it first", mezzo::name_of(other)));
  }
  if (plan.dtype == Dtype::bf16 && target == Target::cpu &&
      std::ranges::any_of(graph.nodes, is_product)) {
    report.warnings.emplace_back(
        "ONNX Runtime's CPU provider has no bf16 arithmetic, so products stay in fp32");
  } else if (!has(plan.dtype) && std::ranges::none_of(plan.nodes, reads_low)) {
    report.warnings.push_back(
        std::format("no node has {}; the report gives the reasons", mezzo::name_of(plan.dtype)));
  }
  if (plan.dtype == Dtype::fp16 && target == Target::generic)
    caution_about_the_cpu(graph, plan, report);
}

void caution_about_target(const Model& model, const Graph& graph, const ConvertOptions& options,
                          Report& report) {
  if (options.target == Target::generic) {
    if (short_provider_name(options.provider) != traits_of(Target::webgpu).name) return;
    report.warnings.emplace_back(
        "the model is measured in the webgpu provider, but planned for the generic target; give "
        "--target webgpu too");
    return;
  }
  const Node* unsafe = first_without_kernel(graph, options.target);
  for (const auto& [node, summation] : find_narrow_sums(graph, options.target)) {
    if (unsafe == nullptr && parts_for_safety(graph, *node, summation, opset_of(model)) != 1)
      unsafe = node;
  }
  if (unsafe == nullptr) return;
  report.warnings.push_back(std::format(
      R"(the {} node "{}" has 16 bits already, which is not safe on the {} target; convert the )"
      "fp32 original, or restore this model first",
      short_op(*unsafe), name_of(graph, *unsafe), traits_of(options.target).name));
}

void caution_about_samples(const Judge& judge, Report& report) {
  if (!judge.has_nothing_to_compare()) return;
  report.warnings.emplace_back(kNothingToCompare);
}

}  // namespace mezzo::onnx
