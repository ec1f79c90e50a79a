#include "report/html/diagnosis_page.h"

#include <format>
#include <ranges>

#include "core/formats.h"
#include "report/figures.h"
#include "report/html/charts.h"

namespace mezzo::report {
namespace {

Html findings(const DiagnosisPage& diagnosis) {
  Table table({column("Module", Content::name), column("Op", Content::word),
               column("Fault", Content::word), column("What happens", Content::text)});
  for (const auto& [module, op, pass, kind, detail] : diagnosis.findings) {
    table.add_row(module, op, html("{} <small>{}</small>", kind, pass), detail);
  }
  return table.render();
}

Html policy(std::string_view toml) {
  if (toml.empty()) return {};
  Html lines;
  for (const auto line : std::views::split(toml, '\n')) {
    lines += html("{}\n", std::string_view(line.begin(), line.end()));
  }
  return html("<pre>{}</pre>\n", lines);
}

Html sources(const DiagnosisPage& diagnosis) {
  if (diagnosis.sources.empty()) return {};
  Table table(
      {column("Module", Content::name), column("Op", Content::word), column("Pass", Content::word),
       column("Share", Content::number), column("", Content::plot)},
      10);
  for (const ErrorSource& source : diagnosis.sources) {
    table.add_row(source.module, source.op, source.pass, percent(source.share),
                  share_bar(source.share));
  }
  return html("{}{}",
              note("Each op's share of all the growth in squared error, from what it is given to "
                   "what it passes on."),
              table.render());
}

Html histograms(std::span<const TensorHistogram> tensors, Dtype format, std::string_view subject) {
  if (tensors.empty()) return {};
  const RangeAxis axis(format);
  Table table({column("Module", Content::name),
               column("Tensor", Content::word),
               column("Type", Content::badge),
               column("Largest", Content::number),
               {.heading = axis.heading(), .content = Content::plot}},
              20);
  for (const TensorHistogram& tensor : tensors) {
    table.add_row(tensor.module, tensor.what, dtype_badge(tensor.dtype), scientific(tensor.largest),
                  axis.histogram(tensor.lowest_exponent, tensor.counts));
  }
  return html("{}{}{}",
              note(std::format("{} against the limits of {}, with one bar for each power of two. "
                               "Heights are logarithmic, and zeros are left out.",
                               subject, name_of(format))),
              axis.legend(), axis.around(table.render()));
}

}  // namespace

std::string to_html(const DiagnosisPage& diagnosis) {
  const auto sections = std::to_array<Section>({
      {.id = "findings", .title = "Findings", .body = findings(diagnosis)},
      {.id = "policy", .title = "Policy", .body = policy(diagnosis.policy)},
      {.id = "error", .title = "Where the error comes from", .body = sources(diagnosis)},
      {.id = "values",
       .title = "Values",
       .body = histograms(diagnosis.values, diagnosis.format, "Magnitudes in fp32")},
      {.id = "gradients",
       .title = "Gradients",
       .body = histograms(diagnosis.gradients, diagnosis.format,
                          "The gradients of fp32, times the loss scale,")},
  });
  Html headline = banner(diagnosis.tone, html("<strong>{}</strong>", diagnosis.verdict));
  for (const std::string& text : diagnosis.notes) headline += note(text);
  return page(diagnosis.model, diagnosis.setting, headline, sections);
}

}  // namespace mezzo::report
