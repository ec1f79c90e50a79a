#include "report/digest.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <functional>
#include <limits>
#include <unordered_map>
#include <utility>

#include "report/figures.h"

namespace mezzo::onnx {
namespace {

using Nodes = std::vector<const NodeReport*>;

// The largest group first; among equals, the one that runs first.
std::vector<Nodes> group_by(std::span<const NodeReport* const> nodes,
                            std::string NodeReport::* field) {
  std::vector<Nodes> groups;
  std::unordered_map<std::string_view, size_t> places;
  for (const NodeReport* node : nodes) {
    const auto [place, added] = places.try_emplace(node->*field, groups.size());
    if (added) groups.emplace_back();
    groups[place->second].push_back(node);
  }
  std::ranges::stable_sort(groups, std::greater(), [](const Nodes& group) { return group.size(); });
  return groups;
}

// With enough digits that an error just past the tolerance does not look equal to it.
std::string told_apart(double error, double tolerance) {
  int digits = 3;
  while (error > tolerance && digits < std::numeric_limits<double>::max_digits10 &&
         report::scientific(error, digits) == report::scientific(tolerance, digits)) {
    ++digits;
  }
  return report::scientific(error, digits);
}

}  // namespace

std::vector<Fp32Group> fp32_groups(const Report& report) {
  Nodes wide;
  for (const NodeReport& node : report.nodes) {
    if (node.dtype == Dtype::fp32) wide.push_back(&node);
  }
  std::vector<Fp32Group> groups;
  for (Nodes& nodes : group_by(wide, &NodeReport::reason)) {
    const std::string_view reason = nodes.front()->reason;
    groups.push_back({.reason = reason, .nodes = std::move(nodes)});
  }
  return groups;
}

std::string list_ops(std::span<const NodeReport* const> nodes, size_t most) {
  const std::vector<Nodes> groups = group_by(nodes, &NodeReport::op);
  std::string list;
  size_t standard = 0;
  std::int64_t left_out = 0;
  for (const Nodes& group : groups) {
    const std::string& op = group.front()->op;
    if (op.find("::") == std::string::npos && ++standard > most) {
      ++left_out;
      continue;
    }
    list += (list.empty() ? "" : ", ") + op;
    if (groups.size() > 1 && group.size() > 1) {
      list += std::format(" ({})", report::grouped(std::ssize(group)));
    }
  }
  if (left_out > 0) list += " and " + report::counted(left_out, "other op");
  return list;
}

std::string share_and_fallbacks(const PluginCoverage& coverage) {
  std::string ops;
  for (const std::string& op : coverage.fallbacks) ops += (ops.empty() ? "" : ", ") + op;
  return (coverage.arithmetic ? report::percent(*coverage.arithmetic) + " of the arithmetic; "
                              : "") +
         (ops.empty() ? "nothing falls back" : "the CPU provider runs " + ops);
}

std::int64_t count_low_nodes(const Report& report) {
  return std::ssize(report.nodes) -
         std::ranges::count(report.nodes, Dtype::fp32, &NodeReport::dtype);
}

Dtype low_format(const Report& report) {
  if (report.conversion) return report.conversion->dtype;
  for (const TensorReport& tensor : report.tensors) {
    if (tensor.dtype != Dtype::fp32) return tensor.dtype;
  }
  for (const NodeReport& node : report.nodes) {
    if (node.dtype != Dtype::fp32) return node.dtype;
  }
  return Dtype::fp16;
}

std::vector<const TensorReport*> error_sources(const Report& report) {
  std::vector<const TensorReport*> sources;
  for (const TensorReport& tensor : report.tensors) {
    if (tensor.error_share > 0) sources.push_back(&tensor);
  }
  std::ranges::stable_sort(sources, std::greater(), &TensorReport::error_share);
  return sources;
}

std::vector<const OutputError*> worst_outputs(const Verification& verification) {
  std::vector<const OutputError*> outputs;
  outputs.reserve(verification.outputs.size());
  for (const OutputError& output : verification.outputs) outputs.push_back(&output);
  std::ranges::stable_sort(outputs, std::greater(), [](const OutputError* output) {
    const double error =
        std::isnan(output->error) ? std::numeric_limits<double>::infinity() : output->error;
    return std::pair(error > output->tolerance.value_or(error), error);
  });
  return outputs;
}

std::int64_t search_runs(const Report& report) {
  const bool searched = report.verification && report.verification->tolerance;
  return searched && report.conversion ? report.conversion->runs : 0;
}

std::string method(const Verification& verification) {
  if (verification.provider)
    return std::format("The model ran in ONNX Runtime's {} provider.", *verification.provider);
  if (!verification.target || *verification.target == "generic")
    return "16-bit arithmetic was emulated, which assumes fp32 accumulators.";
  return std::format("16-bit arithmetic was emulated, with the sums of the {} target.",
                     *verification.target);
}

std::string narrow_sums_caution(const Verification& verification) {
  const auto& sums = verification.narrow_sums;
  if (!sums || sums->nodes.empty()) return {};
  return std::format(
      "With sums in 16 bits, as on WebGPU, the error would be {}. Convert for that target, or "
      "these would fail:",
      report::scientific(sums->error));
}

std::string label_of(const OutputError& output) {
  const std::string metric = output.metric.value_or("l2");
  return metric == "l2" ? output.name : std::format("{} ({})", output.name, metric);
}

std::string verdict(const Report& report, const Verification& verification) {
  if (verification.no_kernel) {
    return std::format(R"(Failed: the target cannot run "{}" in 16 bits; convert for that target.)",
                       *verification.no_kernel);
  }
  const bool finite = std::isfinite(verification.error);
  constexpr std::string_view kUnbounded = "differs from fp32 in its NaNs, infinities or shape";
  if (!verification.tolerance) {
    if (!finite) return std::format("An output {}; no tolerance was set.", kUnbounded);
    return std::format("The worst error is {}; no tolerance was set.",
                       report::scientific(verification.error));
  }
  const std::string tolerance = report::shortest_scientific(*verification.tolerance);
  if (!finite && !report.passed()) {
    return std::format("Failed: an output {}; the tolerance is {}.", kUnbounded, tolerance);
  }
  return std::format("{}: the worst error, {}, {} the tolerance of {}.",
                     report.passed() ? "Passed" : "Failed",
                     told_apart(verification.error, *verification.tolerance),
                     report.passed() ? "is within" : "exceeds", tolerance);
}

}  // namespace mezzo::onnx
