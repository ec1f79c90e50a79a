#pragma once

// The frame of a self-contained page, and the parts that any report is built from.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "mezzo/dtype.h"
#include "report/html/html.h"

namespace mezzo::report {

enum class Tone : std::uint8_t { plain, good, caution, bad };

struct Section {
  std::string_view id;
  std::string_view title;
  Html body;  // A section without one is left out.
};

std::string page(std::string_view title, std::string_view subtitle, const Html& headline,
                 std::span<const Section> sections);

// A statement in a box, with smaller print below it.
Html banner(Tone tone, const Html& statement, std::string_view detail = {});

// A paragraph in muted print.
Html note(std::string_view text);

struct Figure {
  std::string label;
  std::string value;
  std::string detail;
};

Html figure_cards(std::span<const Figure> figures);

Html dtype_badge(Dtype dtype);

// A bar that fills `share` of its cell.
Html share_bar(double share, Tone tone = Tone::plain);

// Decides a column's width, its alignment, and how it sorts.
enum class Content : std::uint8_t { name, text, word, badge, number, plot };

struct Column {
  Html heading;
  Content content = Content::text;
};

Column column(std::string_view heading, Content content);

// Note [Long tables]
// A browser parses 20,000 rows quickly but lays them out slowly. So only the first rows are shown,
// and the rest lie in closed <details>, which are not laid out. Where scripts run, page.js gathers
// them all behind a filter.
class Table {
 public:
  explicit Table(std::vector<Column> columns, size_t rows_shown = 15);

  // One cell for each column. Each is Html, or text.
  template <class... Cells>
  void add_row(const Cells&... cells) {
    Html& row = rows_.emplace_back();
    size_t column = 0;
    (add_cell(row, column++, as_markup(cells)), ...);
  }

  // Nothing, if there are no rows.
  [[nodiscard]] Html render() const;

 private:
  void add_cell(Html& row, size_t column, std::string_view markup) const;
  [[nodiscard]] Html render_rows(size_t first, size_t end) const;

  std::vector<Column> columns_;
  size_t rows_shown_;
  std::vector<Html> rows_;
};

}  // namespace mezzo::report
