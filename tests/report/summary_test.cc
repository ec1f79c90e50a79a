#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <format>
#include <limits>

#include "mezzo/onnx_report.h"

namespace mezzo::onnx {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

Report verified(double error, std::optional<double> tolerance) {
  return {.verification = Verification{.samples = 1, .error = error, .tolerance = tolerance},
          .tensors = {{.name = "t", .node = "culprit", .error_share = 1}}};
}

TEST(Summary, DescribesAConversion) {
  const Report report = {
      .model = "m.onnx",
      .conversion = Conversion{.target = "cpu",
                               .weight_bytes = 4000,
                               .low_weight_bytes = 3000,
                               .low_arithmetic = 0.9,
                               .casts = 2,
                               .bytes_before = 8100,
                               .bytes_after = 4200},
      .nodes = {{.name = "a", .op = "MatMul", .dtype = Dtype::fp16},
                {.name = "b", .op = "Exp", .reason = "it is steep"},
                {.name = "c", .op = "Sqrt", .reason = "it normalises"},
                {.name = "d", .op = "Pow", .reason = "it normalises"},
                {.name = "e", .op = "Pow", .reason = "it normalises"}},
      .warnings = {"not here"},
  };
  EXPECT_EQ(report.summary(), R"(m.onnx in fp16, for the cpu target
  nodes in 16 bits       1 of 5 (20.0%)
  weights in 16 bits     3.0 kB of 4.0 kB (75.0%)
  arithmetic in 16 bits  90.0%
  casts added            2
  size                   8.1 kB before, 4.2 kB after

Nodes kept in fp32
  3  because it normalises
     Pow (2), Sqrt, such as c
  1  because it is steep
     Exp: b)");
}

TEST(Summary, DescribesAFailedVerification) {
  const Report report = {
      .model = "m.onnx",
      .verification =
          Verification{.samples = 2,
                       .synthetic = true,
                       .error = 0.25,
                       .tolerance = 0.01,
                       .outputs = {{.name = "y", .error = 1e-3}, {.name = "logits", .error = 0.25}},
                       .first_overflow = "square",
                       .branches_not_run = {"if/else_branch"}},
      .tensors = {{.name = "w", .error_share = 0.1},
                  {.name = "t", .graph = "loop/body", .node = "sum", .error_share = 0.9},
                  {.name = "exact"}},
  };
  EXPECT_EQ(report.summary(), R"(Error of m.onnx against fp32, on 2 synthetic samples
  logits  2.50e-1
  y       1.00e-3

First to overflow
  square

Branches that never ran, and so are not verified
  if/else_branch

Largest sources of error
   90.0%  sum in loop/body
   10.0%  w

The inputs are synthetic: real data may give other errors.
16-bit arithmetic was emulated, which assumes fp32 accumulators.
Failed: the worst error, 2.50e-1, exceeds the tolerance of 1e-2.)");
}

TEST(Summary, BlamesNothingWhenItPasses) {
  EXPECT_THAT(verified(1e-3, 1e-2).summary(),
              AllOf(HasSubstr("Passed"), Not(HasSubstr("culprit"))));
}

TEST(Summary, ShowsTheDigitThatFailed) {
  EXPECT_THAT(verified(0.010002, 0.01).summary(), HasSubstr("1.0002e-2, exceeds"));
}

TEST(Summary, ExplainsAnInfiniteError) {
  const double infinity = std::numeric_limits<double>::infinity();
  EXPECT_THAT(verified(infinity, 0.01).summary(), HasSubstr("Failed: an output differs"));
  EXPECT_THAT(verified(infinity, std::nullopt).summary(), HasSubstr("NaNs, infinities or shape"));
}

TEST(Summary, CountsRunsOnlyForASearch) {
  Report searched = verified(1e-3, 1e-2);
  Report measured = verified(1e-3, std::nullopt);
  searched.conversion = measured.conversion = Conversion{.runs = 12};
  EXPECT_THAT(searched.summary(), HasSubstr("search took 12 runs"));
  EXPECT_THAT(measured.summary(), AllOf(HasSubstr("no tolerance"), Not(HasSubstr("search"))));
}

TEST(Summary, StaysShortButNamesEveryOpWithADomain) {
  Report report = {.conversion = Conversion()};
  for (int i = 0; i < 200'000; ++i) {
    report.nodes.push_back({.op = std::format("Op{}", i % 50), .reason = std::to_string(i / 2)});
  }
  report.nodes.push_back({.op = "my::Rare", .reason = "it is rare"});
  const std::string summary = report.summary();
  EXPECT_LT(summary.size(), 1000);
  EXPECT_THAT(summary, AllOf(HasSubstr("my::Rare"), HasSubstr("99,995 other reasons")));
}

TEST(Summary, KeepsTheWorstOfManyOutputs) {
  Verification verification;
  for (int i = 0; i < 100; ++i) {
    verification.outputs.push_back({.name = std::format("out{}", i), .error = i * 1e-3});
  }
  EXPECT_THAT(Report{.verification = verification}.summary(),
              AllOf(HasSubstr("out99"), Not(HasSubstr("out91")), HasSubstr("92 more outputs")));
}

TEST(Summary, LetsNoControlCharacterThrough) {
  const auto summary_with = [](const std::string& name) {
    return Report{.model = name,
                  .conversion = Conversion{.target = name},
                  .verification = Verification{.error = 1,
                                               .tolerance = 0,
                                               .outputs = {{.name = name}},
                                               .first_overflow = name,
                                               .branches_not_run = {name}},
                  .nodes = {{.name = name, .op = name, .reason = name}},
                  .tensors = {{.name = name, .graph = name, .error_share = 1}}}
        .summary();
  };
  const std::string summary = summary_with("\x1b[2J\r\n\x9b");
  EXPECT_EQ(summary.find_first_of("\x1b\r\x9b"), std::string::npos);
  EXPECT_EQ(std::ranges::count(summary, '\n'), std::ranges::count(summary_with("a"), '\n'));
}

}  // namespace
}  // namespace mezzo::onnx
