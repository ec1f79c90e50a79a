#include <algorithm>
#include <format>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "core/formats.h"
#include "mezzo/onnx_report.h"
#include "report/digest.h"
#include "report/figures.h"
#include "report/printable.h"

namespace mezzo::onnx {
namespace {

using report::abridged;
using report::byte_size;
using report::counted;
using report::grouped;
using report::percent;

constexpr size_t kMostReasons = 6;
constexpr size_t kMostOps = 4;
constexpr size_t kMostOutputs = 8;
constexpr size_t kMostBranches = 5;
constexpr size_t kMostNodes = 20;
constexpr size_t kMostSources = 5;
constexpr size_t kLongestName = 72;

// Lines that belong together. They hold users' text as it came, until Report::summary joins them.
using Paragraph = std::vector<std::string>;

// Labels must be printable already, so that their widths are known.
using Rows = std::vector<std::pair<std::string, std::string>>;

Paragraph aligned(std::string title, const Rows& rows) {
  size_t width = 1;
  for (const auto& [label, value] : rows) width = std::max(width, label.size());
  Paragraph lines = {std::move(title)};
  for (const auto& [label, value] : rows) {
    lines.push_back(std::format("  {:{}}  {}", label, width, value));
  }
  return lines;
}

Paragraph conversion_figures(const Report& report, const Conversion& conversion) {
  const std::int64_t nodes = std::ssize(report.nodes);
  const std::int64_t low = count_low_nodes(report);
  Rows rows = {{"nodes in 16 bits",
                std::format("{} of {} ({})", grouped(low), grouped(nodes), percent(low, nodes))}};
  if (conversion.weight_bytes > 0) {
    rows.emplace_back("weights in 16 bits",
                      std::format("{} of {} ({})", byte_size(conversion.low_weight_bytes),
                                  byte_size(conversion.weight_bytes),
                                  percent(conversion.low_weight_bytes, conversion.weight_bytes)));
  }
  if (conversion.low_arithmetic) {
    rows.emplace_back("arithmetic in 16 bits", percent(*conversion.low_arithmetic));
  }
  if (conversion.plugin)
    rows.emplace_back("in mezzo's provider", share_and_fallbacks(*conversion.plugin));
  rows.emplace_back("casts added", grouped(conversion.casts));
  if (conversion.bytes_after > 0) {
    rows.emplace_back("size", std::format("{} before, {} after", byte_size(conversion.bytes_before),
                                          byte_size(conversion.bytes_after)));
  }
  return aligned(
      std::format("{} in {}, for the {} target", report.model.empty() ? "The model" : report.model,
                  name_of(conversion.dtype), conversion.target),
      rows);
}

Paragraph kept_in_fp32(const Report& report) {
  const std::vector<Fp32Group> groups = fp32_groups(report);
  if (groups.empty()) return {};
  const size_t width = grouped(std::ssize(report.nodes) - count_low_nodes(report)).size();
  Paragraph lines = {"Nodes kept in fp32"};
  const auto add = [&](const std::string& count, const std::string& text) {
    lines.push_back(std::format("  {:>{}}  {}", count, width, text));
  };
  for (const Fp32Group& group : groups | std::views::take(kMostReasons)) {
    add(grouped(std::ssize(group.nodes)), std::format("because {}", group.reason));
    add("", std::format("{}{} {}", list_ops(group.nodes, kMostOps),
                        group.nodes.size() > 1 ? ", such as" : ":",
                        abridged(group.nodes.front()->name, kLongestName)));
  }
  std::vector<const NodeReport*> rest;
  for (const Fp32Group& group : groups | std::views::drop(kMostReasons)) {
    rest.insert(rest.end(), group.nodes.begin(), group.nodes.end());
  }
  if (!rest.empty()) {
    const auto reasons = static_cast<std::int64_t>(groups.size() - kMostReasons);
    add(grouped(std::ssize(rest)),
        std::format("for {}, which a report lists", counted(reasons, "other reason")));
    add("", list_ops(rest, kMostOps));
  }
  return lines;
}

Paragraph output_errors(const Report& report, const Verification& verification) {
  const std::vector<const OutputError*> outputs = worst_outputs(verification);
  Rows rows;
  for (const OutputError* output : outputs | std::views::take(kMostOutputs)) {
    rows.emplace_back(abridged(label_of(*output), kLongestName), report::scientific(output->error));
  }
  const bool named = !report.conversion && !report.model.empty();
  Paragraph lines = aligned(
      std::format(
          "Error of {} against fp32, on {}", named ? report.model : "each output",
          counted(verification.samples, verification.synthetic ? "synthetic sample" : "sample")),
      rows);
  if (outputs.size() > rows.size()) {
    lines.push_back(std::format("  and {}, none worse",
                                counted(std::ssize(outputs) - std::ssize(rows), "more output")));
  }
  return lines;
}

Paragraph first_overflow(const Verification& verification) {
  if (!verification.first_overflow) return {};
  return {"First to overflow", "  " + *verification.first_overflow};
}

Paragraph listed(std::string title, const std::vector<std::string>& names, size_t most) {
  if (names.empty()) return {};
  Paragraph lines = {std::move(title)};
  for (const std::string& name : names | std::views::take(most)) {
    lines.push_back("  " + abridged(name, kLongestName));
  }
  if (names.size() > most) lines.push_back(std::format("  and {} more", names.size() - most));
  return lines;
}

Paragraph largest_sources(const Report& report) {
  const std::vector<const TensorReport*> sources = error_sources(report);
  if (report.passed() || sources.empty()) return {};
  Paragraph lines = {"Largest sources of error"};
  for (const TensorReport* tensor : sources | std::views::take(kMostSources)) {
    // The node's name is the one to give a policy's scope.
    const std::string& name = tensor->node.empty() ? tensor->name : tensor->node;
    lines.push_back(std::format("  {:>6}  {}{}{}", percent(tensor->error_share),
                                abridged(name, kLongestName), tensor->graph.empty() ? "" : " in ",
                                abridged(tensor->graph, kLongestName)));
  }
  return lines;
}

Paragraph conclusion(const Report& report, const Verification& verification) {
  Paragraph lines;
  if (verification.synthetic) lines.emplace_back(kSyntheticNote);
  lines.push_back(method(verification));
  if (const std::int64_t runs = search_runs(report); runs > 0) {
    lines.push_back(std::format("The search took {} of the model.", counted(runs, "run")));
  }
  lines.push_back(verdict(report, verification));
  return lines;
}

}  // namespace

std::string Report::summary() const {
  std::string text;
  const auto add = [&](const Paragraph& lines) {
    if (!text.empty() && !lines.empty()) text += '\n';
    for (const std::string& line : lines) text += report::printable(line) + '\n';
  };
  if (conversion) {
    add(conversion_figures(*this, *conversion));
    add(kept_in_fp32(*this));
    if (conversion->moved) add(listed("Moved because of the data", *conversion->moved, kMostNodes));
  }
  if (verification) {
    add(output_errors(*this, *verification));
    add(first_overflow(*verification));
    add(listed("Branches that never ran, and so are not verified", verification->branches_not_run,
               kMostBranches));
    if (verification->narrow_sums) {
      add(listed(narrow_sums_caution(*verification), verification->narrow_sums->nodes, kMostNodes));
    }
    add(largest_sources(*this));
    add(conclusion(*this, *verification));
  }
  if (!text.empty()) text.pop_back();
  return text;
}

}  // namespace mezzo::onnx
