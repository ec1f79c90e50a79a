#include "report/html/onnx_page.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <format>
#include <functional>
#include <vector>

#include "core/formats.h"
#include "report/digest.h"
#include "report/figures.h"
#include "report/html/charts.h"
#include "report/html/page.h"
#include "report/printable.h"

namespace mezzo::onnx {
namespace {

using report::banner;
using report::byte_size;
using report::column;
using report::Content;
using report::counted;
using report::dtype_badge;
using report::Figure;
using report::grouped;
using report::html;
using report::Html;
using report::note;
using report::percent;
using report::scientific;
using report::share_bar;
using report::Table;
using report::Tone;

constexpr size_t kMostOpsShown = 8;
constexpr size_t kLongestLabel = 48;

Html name_in(std::string_view graph, std::string_view name) {
  return graph.empty() ? html("{}", name) : html("{} <small>in {}</small>", name, graph);
}

Html tensor_name(const TensorReport& tensor) {
  Html name = name_in(tensor.graph, tensor.name);
  if (tensor.weight) name += html(" <small>weight</small>");
  return name;
}

std::string subtitle(const Report& report) {
  if (!report.conversion) return "Compared with the original model";
  return std::format("In {}, for the {} target", name_of(report.conversion->dtype),
                     report.conversion->target);
}

Html verdict_banners(const Report& report) {
  if (!report.verification) {
    return banner(Tone::plain, html("<strong>Not verified.</strong>"),
                  "To measure the error, run mezzo verify or convert with --data.");
  }
  const Verification& verification = *report.verification;
  Tone tone = verification.tolerance ? Tone::good : Tone::plain;
  if (!report.passed() || !std::isfinite(verification.error)) tone = Tone::bad;
  std::string detail = std::format("Measured on {}. ", counted(verification.samples, "sample"));
  if (verification.synthetic) detail += std::format("{} ", kSyntheticNote);
  if (const std::int64_t runs = search_runs(report); runs > 0) {
    detail += std::format("The search took {} of the model. ", counted(runs, "run"));
  }
  detail += method(verification);
  Html banners = banner(tone, html("<strong>{}</strong>", verdict(report, verification)), detail);
  if (verification.first_overflow) {
    banners += banner(Tone::caution,
                      html("First to overflow: <code>{}</code>", *verification.first_overflow));
  }
  return banners;
}

std::vector<Figure> headline_figures(const Report& report) {
  std::vector<Figure> figures;
  const auto add = [&](std::string label, std::string value, std::string detail) {
    figures.emplace_back(std::move(label), std::move(value), std::move(detail));
  };
  if (report.verification) {
    add("Worst error", scientific(report.verification->error),
        "over " + counted(std::ssize(report.verification->outputs), "output"));
  }
  if (const std::int64_t nodes = std::ssize(report.nodes); nodes > 0) {
    const std::int64_t low = count_low_nodes(report);
    add("Nodes in 16 bits", percent(low, nodes), grouped(low) + " of " + grouped(nodes));
  }
  if (!report.conversion) return figures;
  const Conversion& conversion = *report.conversion;
  if (conversion.low_arithmetic) {
    add("Arithmetic in 16 bits", percent(*conversion.low_arithmetic), "of multiplications");
  }
  if (conversion.plugin && conversion.plugin->arithmetic) {
    add("In mezzo's provider", percent(*conversion.plugin->arithmetic),
        share_and_fallbacks({.fallbacks = conversion.plugin->fallbacks}));
  }
  if (conversion.weight_bytes > 0) {
    add("Weights in 16 bits", percent(conversion.low_weight_bytes, conversion.weight_bytes),
        byte_size(conversion.low_weight_bytes) + " of " + byte_size(conversion.weight_bytes));
  }
  add("Casts added", grouped(conversion.casts), "");
  if (conversion.bytes_after > 0) {
    add("Size", byte_size(conversion.bytes_after), "from " + byte_size(conversion.bytes_before));
  }
  return figures;
}

Html warnings(const Report& report) {
  Table table({column("Warning", Content::text)});
  for (const std::string& warning : report.warnings) table.add_row(warning);
  if (report.verification) {
    for (const std::string& branch : report.verification->branches_not_run) {
      table.add_row(html("the branch <code>{}</code> never ran, and so is not verified", branch));
    }
  }
  return table.render();
}

Html outputs(const Report& report) {
  if (!report.verification || report.verification->outputs.empty()) return {};
  const Verification& verification = *report.verification;
  Table table({column("Output", Content::name), column("Error", Content::number),
               column(verification.tolerance ? "Share of the tolerance" : "Share of the worst",
                      Content::plot)},
              10);
  for (const OutputError* output : worst_outputs(verification)) {
    const double limit =
        output->tolerance.value_or(verification.tolerance.value_or(verification.error));
    const bool within = std::isfinite(output->error) && output->error <= limit;
    const double share = output->error == 0 ? 0 : output->error / limit;
    table.add_row(label_of(*output), scientific(output->error),
                  share_bar(share, within ? Tone::plain : Tone::bad));
  }
  return html("{}{}",
              note("The worst over the samples. Unless a metric is named, it is the relative L2 "
                   "distance from the fp32 result, or for an output that is not floating the "
                   "share of elements that differ."),
              table.render());
}

Html error_along_the_run(const Report& report) {
  std::vector<double> errors;
  std::string_view first;
  std::string_view last;
  for (const TensorReport& tensor : report.tensors) {
    if (tensor.weight || !tensor.error) continue;
    if (errors.empty()) first = tensor.name;
    last = tensor.name;
    errors.push_back(*tensor.error);
  }
  std::optional<report::Level> level;
  if (report.verification && report.verification->tolerance) {
    level = {.value = *report.verification->tolerance, .label = "tolerance"};
  }
  const Html chart = report::sequence_chart(errors, level, report::abridged(first, kLongestLabel),
                                            report::abridged(last, kLongestLabel));
  if (chart.markup.empty()) return {};
  const bool finite = std::ranges::all_of(errors, [](double e) { return std::isfinite(e); });
  return html("{}{}",
              note(std::format("Each tensor's estimated error, in running order.{}",
                               finite ? "" : " In the red columns it is not finite.")),
              chart);
}

Html sources_of_error(const Report& report) {
  const std::vector<const TensorReport*> sources = error_sources(report);
  if (sources.empty()) return error_along_the_run(report);
  Table table({column("Tensor", Content::name), column("Type", Content::badge),
               column("Error", Content::number), column("Share", Content::number),
               column("", Content::plot)},
              10);
  for (const TensorReport* tensor : sources) {
    Html name = tensor_name(*tensor);
    if (!tensor->node.empty()) name += html("<br><small> from {}</small>", tensor->node);
    table.add_row(name, dtype_badge(tensor->dtype), tensor->error ? scientific(*tensor->error) : "",
                  percent(tensor->error_share), share_bar(tensor->error_share));
  }
  return html("{}{}{}", error_along_the_run(report),
              note("Each tensor's share of all the growth in squared error, from a node's inputs "
                   "to its outputs."),
              table.render());
}

Html node_list(const std::vector<std::string>& names) {
  Table table({column("Node", Content::name)});
  for (const std::string& name : names) table.add_row(name);
  return table.render();
}

Html narrow_sums(const Report& report) {
  if (!report.verification || !report.verification->narrow_sums) return {};
  const std::string caution = narrow_sums_caution(*report.verification);
  if (caution.empty()) return {};
  return html("{}{}", note(caution), node_list(report.verification->narrow_sums->nodes));
}

Html moved(const Report& report) {
  return report.conversion && report.conversion->moved ? node_list(*report.conversion->moved)
                                                       : Html();
}

Html fp32_table(const Report& report) {
  Table table({column("Nodes", Content::number), column("Because", Content::text),
               column("Ops", Content::text), column("Example", Content::name)});
  for (const Fp32Group& group : fp32_groups(report)) {
    const NodeReport& example = *group.nodes.front();
    table.add_row(grouped(std::ssize(group.nodes)), group.reason,
                  list_ops(group.nodes, kMostOpsShown), name_in(example.graph, example.name));
  }
  return table.render();
}

Html ranges(const Report& report) {
  std::vector<std::pair<const TensorReport*, Range>> measured;
  for (const TensorReport& tensor : report.tensors) {
    if (tensor.range) measured.emplace_back(&tensor, *tensor.range);
  }
  if (measured.empty()) return {};
  const Dtype format = low_format(report);
  const report::RangeAxis axis(format);
  std::ranges::stable_sort(measured, std::greater(), [](const auto& entry) {
    return std::fmax(entry.second.largest, 0.0);  // NaN has no order.
  });
  Table table({column("Tensor", Content::name),
               column("Type", Content::badge),
               column("Smallest", Content::number),
               column("Typical", Content::number),
               column("Largest", Content::number),
               {.heading = axis.heading(), .content = Content::plot}},
              20);
  for (const auto& [tensor, range] : measured) {
    table.add_row(tensor_name(*tensor), dtype_badge(tensor->dtype), scientific(range.smallest),
                  scientific(range.typical), scientific(range.largest),
                  axis.bar(range.smallest, range.typical, range.largest));
  }
  return html("{}{}{}",
              note(std::format("Nonzero magnitudes in fp32 against the limits of {}, the largest "
                               "first. The dot marks the typical one, the root mean square.",
                               name_of(format))),
              axis.legend(), axis.around(table.render()));
}

Html nodes(const Report& report) {
  Table table({column("Node", Content::name), column("Op", Content::word),
               column("Type", Content::badge), column("Because", Content::text)},
              25);
  for (const NodeReport& node : report.nodes) {
    table.add_row(name_in(node.graph, node.name), node.op, dtype_badge(node.dtype), node.reason);
  }
  return table.render();
}

}  // namespace

std::string report_to_html(const Report& report) {
  const auto sections = std::to_array<report::Section>({
      {.id = "warnings", .title = "Warnings", .body = warnings(report)},
      {.id = "outputs", .title = "Outputs", .body = outputs(report)},
      {.id = "error", .title = "Where the error comes from", .body = sources_of_error(report)},
      {.id = "sums", .title = "Sums in 16 bits", .body = narrow_sums(report)},
      {.id = "moved", .title = "Moved because of the data", .body = moved(report)},
      {.id = "fp32", .title = "Kept in fp32", .body = fp32_table(report)},
      {.id = "ranges", .title = "Ranges", .body = ranges(report)},
      {.id = "nodes", .title = "Nodes", .body = nodes(report)},
  });
  const Html headline =
      html("{}{}", verdict_banners(report), report::figure_cards(headline_figures(report)));
  return report::page(report.model.empty() ? "Unnamed model" : report.model, subtitle(report),
                      headline, sections);
}

}  // namespace mezzo::onnx
