#include "report/html/page.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/formats.h"
#include "report/figures.h"
#include "report/html/page_assets.h"

namespace mezzo::report {
namespace {

constexpr size_t kRowsPerFold = 1000;

// The classes in page.css, in the order of the enumerators.
std::string_view class_of(Tone tone) {
  constexpr std::array<std::string_view, 4> kClasses = {"plain", "good", "caution", "bad"};
  return kClasses.at(static_cast<size_t>(tone));
}

std::string_view class_of(Content content) {
  constexpr std::array<std::string_view, 6> kClasses = {"name",  "text",   "word",
                                                        "badge", "number", "plot"};
  return kClasses.at(static_cast<size_t>(content));
}

std::string row_number(size_t number) { return grouped(static_cast<std::int64_t>(number)); }

}  // namespace

std::string page(std::string_view title, std::string_view subtitle, const Html& headline,
                 std::span<const Section> sections) {
  Html links;
  Html body;
  for (const Section& section : sections) {
    if (section.body.markup.empty()) continue;
    links += html(R"(<a href="#{}">{}</a>)", section.id, section.title);
    body += html("<section id=\"{}\">\n<h2>{}</h2>\n{}</section>\n", section.id, section.title,
                 section.body);
  }
  return html(R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>{0} - mezzo report</title>
<style>
{1}</style>
</head>
<body>
<header>
<p class="brand">mezzo report</p>
<h1>{0}</h1>
<p class="muted">{2}</p>
{3}</header>
<nav>{4}</nav>
<main>
{5}</main>
<script>
{6}</script>
</body>
</html>
)",
              title, Html{std::string(page_style())}, subtitle, headline, links, body,
              Html{std::string(page_script())})
      .markup;
}

Html banner(Tone tone, const Html& statement, std::string_view detail) {
  return html("<div class=\"banner {}\">{}<small>{}</small></div>\n", class_of(tone), statement,
              detail);
}

Html note(std::string_view text) { return html("<p class=\"muted\">{}</p>\n", text); }

Html figure_cards(std::span<const Figure> figures) {
  Html cards;
  for (const Figure& figure : figures) {
    cards += html("<div><dt>{}</dt><dd>{}<small>{}</small></dd></div>\n", figure.label,
                  figure.value, figure.detail);
  }
  return html("<dl class=\"figures\">\n{}</dl>\n", cards);
}

Html dtype_badge(Dtype dtype) { return html(R"(<b class="{0}">{0}</b>)", name_of(dtype)); }

Html share_bar(double share, Tone tone) {
  return html(R"(<i class="share {}" style="--share:{:.1f}%"></i>)", class_of(tone),
              share < 1 ? 100 * std::max(share, 0.0) : 100.0);
}

Column column(std::string_view heading, Content content) {
  return {.heading = html("{}", heading), .content = content};
}

Table::Table(std::vector<Column> columns, size_t rows_shown)
    : columns_(std::move(columns)), rows_shown_(rows_shown) {}

void Table::add_cell(Html& row, size_t column, std::string_view markup) const {
  row.markup.append("<td class=\"").append(class_of(columns_.at(column).content)).append("\">");
  row.markup.append(markup).append("</td>");
}

Html Table::render_rows(size_t first, size_t end) const {
  Html table = html("<table>\n<thead><tr>");
  for (const Column& column : columns_) {
    table += html(R"(<th class="{}">{}</th>)", class_of(column.content), column.heading);
  }
  table += html("</tr></thead>\n<tbody>\n");
  for (size_t i = first; i < end; ++i) table += html("<tr>{}</tr>\n", rows_[i]);
  table += html("</tbody>\n</table>\n");
  return table;
}

Html Table::render() const {
  if (rows_.empty()) return {};
  const size_t shown = std::min(rows_shown_, rows_.size());
  Html folds;
  for (size_t first = shown; first < rows_.size(); first += kRowsPerFold) {
    const size_t end = std::min(first + kRowsPerFold, rows_.size());
    folds += html("<details><summary>Rows {} to {}</summary>\n{}</details>\n",
                  row_number(first + 1), row_number(end), render_rows(first, end));
  }
  if (rows_.size() - shown > kRowsPerFold) {
    folds = html("<details><summary>{} more rows</summary>\n{}</details>\n",
                 row_number(rows_.size() - shown), folds);
  }
  return html("<div class=\"table\">\n{}{}</div>\n", render_rows(0, shown), folds);
}

}  // namespace mezzo::report
