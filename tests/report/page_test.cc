#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <format>
#include <limits>
#include <vector>

#include "report/html/charts.h"
#include "report/html/onnx_page.h"
#include "report/printable.h"

namespace mezzo::onnx {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

size_t occurrences(std::string_view text, std::string_view part) {
  size_t count = 0;
  for (size_t at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) {
    ++count;
  }
  return count;
}

// Every text in the report is `name`, and every measurement is `number`.
Report report_of(const std::string& name, double number = 0.5) {
  return {
      .model = name,
      .conversion = Conversion{.target = name},
      .verification = Verification{.error = number,
                                   .tolerance = number,
                                   .outputs = {{.name = name, .error = number}},
                                   .first_overflow = name,
                                   .branches_not_run = {name}},
      .nodes = {{.name = name, .op = name, .graph = name, .reason = name}},
      .tensors = {{.name = name,
                   .graph = name,
                   .node = name,
                   .range = Range{.smallest = number, .typical = number, .largest = number},
                   .error = number,
                   .error_share = 1}},
      .warnings = {name},
  };
}

TEST(Page, KeepsNamesAsText) {
  const std::string plain = report_to_html(report_of("NAME"));
  const std::string page = report_to_html(report_of("</script><script>\"'&{}\xff\x1b"));
  EXPECT_EQ(occurrences(page, R"(&lt;/script&gt;&lt;script&gt;&quot;&#39;&amp;{}\xff\x1b)"),
            occurrences(plain, "NAME"));
  for (const char c : {'<', '>', '"', '\''}) {
    EXPECT_EQ(std::ranges::count(page, c), std::ranges::count(plain, c)) << c;
  }
  EXPECT_TRUE(report::is_utf8(page));
}

TEST(Page, LoadsNothingFromElsewhere) {
  const std::string page = report_to_html(report_of("a"));
  for (const char* reference : {"://", "src=", "url(", "@import", "<link"}) {
    EXPECT_EQ(occurrences(page, reference), 0) << reference;
  }
  EXPECT_EQ(occurrences(page, "href="), occurrences(page, "href=\"#"));
}

TEST(Page, LeavesOutEmptySections) {
  EXPECT_EQ(occurrences(report_to_html(report_of("a")), "<section"), 6);
  EXPECT_THAT(report_to_html({}), AllOf(HasSubstr("Not verified"), Not(HasSubstr("<section"))));
}

TEST(Page, DrawsAnyNumberSomewhere) {
  for (const double number : {0.0, 5e-324, 1e308, std::numeric_limits<double>::infinity(),
                              std::numeric_limits<double>::quiet_NaN()}) {
    const std::string page = report_to_html(report_of("a", number));
    for (const char* position : {"nan%", "inf%", "Vnan", "Vinf", "V-"}) {
      EXPECT_EQ(occurrences(page, position), 0) << number << " " << position;
    }
  }
}

TEST(Page, HoldsEveryNodeButShowsFew) {
  Report report;
  for (int i = 0; i < 20'000; ++i) {
    report.nodes.push_back({.name = std::format("node#{}", i), .dtype = Dtype::fp16});
  }
  const std::string page = report_to_html(report);
  EXPECT_EQ(occurrences(page, "node#"), 20'000);
  EXPECT_LT(occurrences(page.substr(0, page.find("<details>")), "node#"), 100);
}

TEST(Page, StatesTheLimitsOfTheFormatInUse) {
  Report report = {.tensors = {{.dtype = Dtype::fp32}, {.dtype = Dtype::bf16, .range = Range()}}};
  EXPECT_THAT(report_to_html(report),
              AllOf(HasSubstr("9.18e-41"), HasSubstr("1.18e-38"), HasSubstr("3.39e38")));
  report.conversion = Conversion{.dtype = Dtype::fp16};
  EXPECT_THAT(report_to_html(report),
              AllOf(HasSubstr("5.96e-8"), HasSubstr("6.10e-5"), HasSubstr("6.55e4")));
}

TEST(LogAxis, GivesEachDecadeTheSameRoom) {
  const report::LogAxis axis = {.lowest = -2, .highest = 2};
  EXPECT_DOUBLE_EQ(axis.position(0.1), 25);
  EXPECT_DOUBLE_EQ(axis.position(10), 75);
  EXPECT_EQ(axis.position(1e-9), 0);
  EXPECT_EQ(axis.position(1e9), 100);
}

TEST(RangeAxis, MarksWhatTheFormatCannotHold) {
  const report::RangeAxis axis(Dtype::fp16);
  EXPECT_THAT(axis.bar(1, 2, 65504).markup, Not(HasSubstr("bad")));
  EXPECT_THAT(axis.bar(1, 2, 70000).markup, HasSubstr("bad"));
}

TEST(SequenceChart, KeepsOneSpikeAmongManyValues) {
  std::vector<double> values(100'000, 2e-4);
  values[54'321] = 0.5;
  const std::string chart = report::sequence_chart(values, std::nullopt, "", "").markup;
  EXPECT_THAT(chart, HasSubstr(">1e0<"));
  EXPECT_LT(chart.size(), 10'000);
}

}  // namespace
}  // namespace mezzo::onnx
