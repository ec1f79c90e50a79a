#include "report/html/charts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <vector>

#include "core/formats.h"
#include "report/figures.h"

namespace mezzo::report {
namespace {

constexpr size_t kMostColumns = 500;
constexpr int kMostDecades = 8;

// With a margin on both sides, for what the format cannot hold.
LogAxis axis_of(Dtype format) {
  return has_narrow_range(format) ? LogAxis{.lowest = -10, .highest = 8}
                                  : LogAxis{.lowest = -52, .highest = 50};
}

// Whole decades around the finite values above 0.
LogAxis axis_around(std::span<const double> values, const std::optional<Level>& level) {
  double smallest = std::numeric_limits<double>::infinity();
  double largest = 0;
  const auto include = [&](double value) {
    if (!std::isfinite(value) || value <= 0) return;
    smallest = std::min(smallest, value);
    largest = std::max(largest, value);
  };
  for (const double value : values) include(value);
  if (level) include(level->value);
  if (largest == 0) return {};
  const int highest = static_cast<int>(std::floor(std::log10(largest))) + 1;
  const int lowest = static_cast<int>(std::ceil(std::log10(smallest))) - 1;
  return {.lowest = std::max(lowest, highest - kMostDecades), .highest = highest};
}

std::vector<double> column_peaks(std::span<const double> values) {
  std::vector<double> peaks(std::min(values.size(), kMostColumns));
  for (size_t i = 0; i < values.size(); ++i) {
    double& peak = peaks[i * peaks.size() / values.size()];
    peak =
        std::isnan(values[i]) ? std::numeric_limits<double>::infinity() : std::max(peak, values[i]);
  }
  return peaks;
}

// One unit wide for each peak and 100 high. Columns that are not finite get their own colour.
Html draw_columns(const std::vector<double>& peaks, const LogAxis& axis) {
  Html finite;
  Html unbounded;
  for (size_t i = 0; i < peaks.size(); ++i) {
    const bool is_finite = std::isfinite(peaks[i]);
    const auto right = static_cast<double>(i + 1);
    finite += html("V{:.1f}H{}", is_finite ? 100 - axis.position(peaks[i]) : 100.0, right);
    if (!is_finite) unbounded += html("M{} 0h-1v100h1z", right);
  }
  return html(R"(<svg viewBox="0 0 {} 100" preserveAspectRatio="none" aria-hidden="true">)"
              R"(<path d="M0 100{}V100"/><path class="bad" d="{}"/></svg>)",
              static_cast<double>(peaks.size()), finite, unbounded);
}

}  // namespace

double LogAxis::position(double magnitude) const {
  if (std::isnan(magnitude)) return 100;
  if (magnitude <= 0) return 0;
  return std::clamp(100 * (std::log10(magnitude) - lowest) / (highest - lowest), 0.0, 100.0);
}

RangeAxis::RangeAxis(Dtype format) : format_(format), axis_(axis_of(format)) {}

Html RangeAxis::legend() const {
  return html(R"(<ul class="legend">
<li><i class="lost"></i>Below {0}, the smallest subnormal: vanishes</li>
<li><i class="coarse"></i>Below {1}, the smallest normal: loses digits</li>
<li><i class="over"></i>Above {2}, the largest finite: overflows</li>
</ul>
)",
              scientific(smallest_subnormal(format_)), scientific(smallest_normal(format_)),
              scientific(largest_finite(format_)));
}

Html RangeAxis::heading() const {
  Html ticks;
  for (const double limit :
       {smallest_subnormal(format_), smallest_normal(format_), 1.0, largest_finite(format_)}) {
    // In a format with fp32's range the two small limits are too close for two labels.
    if (!has_narrow_range(format_) && limit == smallest_subnormal(format_)) continue;
    ticks += html(R"(<span style="left:{:.1f}%">{}</span>)", axis_.position(limit),
                  limit == 1 ? "1" : scientific(limit, 2));
  }
  return html(R"(<div class="ticks">{}</div>)", ticks);
}

Html RangeAxis::bar(double smallest, double typical, double largest) const {
  if (largest == 0) return html(R"(<i class="range empty"></i>)");
  return html(R"(<i class="range{}" style="--from:{:.1f}%;--at:{:.1f}%;--to:{:.1f}%"></i>)",
              largest > largest_finite(format_) ? " bad" : "", axis_.position(smallest),
              axis_.position(typical), axis_.position(largest));
}

Html RangeAxis::histogram(int lowest_exponent, std::span<const std::int64_t> counts) const {
  // What lies off the axis is gathered in the bar at its end.
  const auto first = static_cast<int>(std::ceil(axis_.lowest * std::log2(10.0)));
  const auto last = static_cast<int>(std::floor(axis_.highest * std::log2(10.0))) - 1;
  std::map<int, double> bars;
  double most = 0;
  for (int i = 0; i < std::ssize(counts); ++i) {
    if (counts[i] == 0) continue;
    double& bar = bars[std::clamp(lowest_exponent + i, first, last)];
    bar += static_cast<double>(counts[i]);
    most = std::max(most, bar);
  }
  std::array<Html, 2> paths;  // What fits, and what overflows.
  for (const auto& [exponent, count] : bars) {
    const double from = std::ldexp(1.0, exponent);
    paths.at(from > largest_finite(format_) ? 1 : 0) +=
        html("M{:.1f} 20V{:.0f}H{:.1f}V20", axis_.position(from),
             18 - (17 * std::log1p(count) / std::log1p(most)), axis_.position(2 * from));
  }
  return html(R"(<svg class="histogram" viewBox="0 0 100 20" preserveAspectRatio="none" )"
              R"(aria-hidden="true"><path d="{}"/><path class="bad" d="{}"/></svg>)",
              paths[0], paths[1]);
}

Html RangeAxis::around(const Html& table) const {
  return html("<div style=\"--subnormal:{:.1f}%;--normal:{:.1f}%;--finite:{:.1f}%\">\n{}</div>\n",
              axis_.position(smallest_subnormal(format_)), axis_.position(smallest_normal(format_)),
              axis_.position(largest_finite(format_)), table);
}

Html sequence_chart(std::span<const double> values, const std::optional<Level>& level,
                    std::string_view left_label, std::string_view right_label) {
  const std::vector<double> peaks = column_peaks(values);
  if (std::ranges::none_of(peaks, [](double peak) { return peak > 0; })) return {};
  const LogAxis axis = axis_around(peaks, level);
  Html lines;
  for (int decade = axis.lowest; decade <= axis.highest; ++decade) {
    lines += html(R"(<div class="grid" style="bottom:{:.1f}%"><span>1e{}</span></div>)",
                  axis.position(std::pow(10.0, decade)), std::to_string(decade));
  }
  lines += draw_columns(peaks, axis);
  if (level) {
    lines += html(R"(<div class="level" style="bottom:{:.1f}%"><span>{}</span></div>)",
                  axis.position(level->value), level->label);
  }
  return html(R"(<figure><div class="chart">{}</div>
<figcaption><span>{}</span><span>{}</span></figcaption></figure>
)",
              lines, left_label, right_label);
}

}  // namespace mezzo::report
