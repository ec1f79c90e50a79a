#pragma once

// Magnitudes on logarithmic axes. Labels are HTML, so they keep their size at any width.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "mezzo/dtype.h"
#include "report/html/html.h"

namespace mezzo::report {

// From 10^lowest to 10^highest.
struct LogAxis {
  int lowest = 0;
  int highest = 1;

  // From 0 to 100. What lies outside is drawn at the nearer end, and NaN at the top.
  [[nodiscard]] double position(double magnitude) const;
};

// Magnitudes against the limits of a number format, as one column of a table.
class RangeAxis {
 public:
  explicit RangeAxis(Dtype format);

  [[nodiscard]] Html legend() const;
  [[nodiscard]] Html heading() const;
  [[nodiscard]] Html bar(double smallest, double typical, double largest) const;
  // `counts` has one entry for each power of two, from 2^lowest_exponent up.
  [[nodiscard]] Html histogram(int lowest_exponent, std::span<const std::int64_t> counts) const;

  // Gives the bars and headings inside `table` their background.
  [[nodiscard]] Html around(const Html& table) const;

 private:
  Dtype format_;
  LogAxis axis_;
};

struct Level {
  double value = 0;
  std::string label;
};

// `values` from left to right, with a line across at `level`. Where there are more values than
// columns, each column shows the largest of its own. Nothing, if no value is above 0.
Html sequence_chart(std::span<const double> values, const std::optional<Level>& level,
                    std::string_view left_label, std::string_view right_label);

}  // namespace mezzo::report
