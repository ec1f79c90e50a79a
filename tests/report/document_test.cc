#include "report/document.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <format>
#include <limits>

#include "core/files.h"
#include "mezzo/error.h"
#include "report/json.h"

namespace mezzo::onnx {
namespace {

using testing::AllOf;
using testing::DoubleEq;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::IsNan;
using testing::Optional;
using testing::StartsWith;
using testing::ThrowsMessage;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr const char* kFixture = MEZZO_FIXTURES "/report_v1.json";

Report round_trip(const Report& report) {
  return report_from_json(report_to_json(report), "r.json");
}

std::string refusal(std::string_view text) {
  try {
    report_from_json(text, "r.json");
  } catch (const InputError& error) {
    return error.what();
  }
  return "accepted";
}

std::string fixture_with(std::string_view from, std::string_view to) {
  std::string text = read_file(kFixture);
  return text.replace(text.find(from), from.size(), to);
}

TEST(Json, LoadsVersion1Whole) {
  const Report report = Report::load(kFixture);
  const auto absent = testing::Eq(std::nullopt);
  EXPECT_EQ(report.model, "tiny.onnx");
  EXPECT_THAT(report.conversion, Optional(FieldsAre(Dtype::bf16, "cpu", 3000, 2000, 0.75, 3,
                                                    5000000000, 3100, 7, absent, absent)));
  EXPECT_THAT(report.verification,
              Optional(FieldsAre(2, true, kInfinity, 0.01,
                                 ElementsAre(FieldsAre("y", 0.002, absent, absent),
                                             FieldsAre("z", kInfinity, absent, absent)),
                                 "square", ElementsAre("choose/else_branch"), absent, absent,
                                 absent, absent)));
  EXPECT_THAT(report.warnings, ElementsAre("say \"é\"\n"));
  EXPECT_THAT(report.nodes,
              ElementsAre(FieldsAre("product", "MatMul", "", Dtype::bf16, "it is low"),
                          FieldsAre("a\xff", "my::Op", "loop/body", Dtype::fp32, "it is unknown")));
  EXPECT_THAT(report.tensors,
              ElementsAre(FieldsAre("w", "", "", Dtype::bf16, true,
                                    Optional(FieldsAre(1e-8, 0.5, 4.0)), std::nullopt, 0.25),
                          FieldsAre("y", "loop/body", "product", Dtype::fp32, false, absent,
                                    Optional(IsNan()), DoubleEq(0.75))));
}

TEST(Json, WritesWhatVersion1Holds) {
  // This one also has the keys that are optional.
  const char* const whole = MEZZO_FIXTURES "/report_v1_targets.json";
  EXPECT_EQ(report_to_json(Report::load(whole)), read_file(whole));
}

TEST(Json, KeepsEveryPairOfBytesInAName) {
  Report report;
  for (int pair = 0; pair < 0x10000; ++pair) {
    report.warnings.push_back({static_cast<char>(pair / 256), static_cast<char>(pair % 256)});
  }
  EXPECT_TRUE(round_trip(report).warnings == report.warnings);
}

TEST(Json, KeepsEveryDigitOfANumber) {
  for (const double number : {0.1 + 0.2, 5e-324, 1.7976931348623157e308, 1e22, -kInfinity}) {
    EXPECT_EQ(round_trip({.tensors = {{.error = number}}}).tensors.at(0).error, number);
  }
}

TEST(Json, KeepsAnEmptyReportEmpty) {
  const Report report = round_trip({});
  EXPECT_FALSE(report.conversion || report.verification);
}

TEST(Json, IgnoresKeysThatItDoesNotKnow) {
  EXPECT_EQ(refusal(fixture_with(R"("casts")", R"("later": [1], "casts")")), "accepted");
}

TEST(Json, RefusesANewerVersion) {
  EXPECT_THAT(refusal(fixture_with(R"("version": 1)", R"("version": 2)")),
              AllOf(StartsWith("r.json"), HasSubstr("version 2"), HasSubstr("upgrade mezzo")));
}

TEST(Json, RefusesWhatIsNotAReport) {
  for (const std::string& text : {std::string(), std::string("[]"), std::string(R"({"format": 1})"),
                                  read_file(kFixture).substr(0, 300), report_document({}, "r.html"),
                                  std::string(100'000, '[') + std::string(100'000, ']')}) {
    EXPECT_THAT(refusal(text), AllOf(HasSubstr("not a mezzo report"), HasSubstr("--report")));
  }
}

TEST(Json, SaysWhereAReportIsDamaged) {
  EXPECT_THAT(refusal(fixture_with(R"("fp32")", R"("fp8")")), HasSubstr("nodes[1].dtype"));
  EXPECT_THAT(refusal(fixture_with("61ff", "61fg")), HasSubstr("nodes[1].name"));
  EXPECT_THAT(refusal(fixture_with(R"("casts": 3, )", "")), HasSubstr("conversion.casts"));
  EXPECT_THAT(refusal(fixture_with(R"("version": 1)", R"("version": "1")")), HasSubstr("version"));
}

TEST(Document, FollowsTheExtensionInAnyCase) {
  EXPECT_THAT(report_document({}, "r.JSON"), StartsWith("{"));
  EXPECT_THAT(report_document({}, "r.Htm"), StartsWith("<!DOCTYPE html>"));
  EXPECT_THAT([] { require_report_extension("r.txt"); },
              ThrowsMessage<InputError>(AllOf(HasSubstr(".json or .html"), HasSubstr("r.txt"))));
}

TEST(Document, SavesAFileThatLoads) {
  const std::string path = std::format("{}mezzo-report-{}.json", testing::TempDir(), getpid());
  Report{.model = "saved"}.save(path);
  EXPECT_EQ(Report::load(path).model, "saved");
  std::filesystem::remove(path);
  EXPECT_THROW(Report::load(path), std::filesystem::filesystem_error);
}

TEST(Passed, IsFalseOnlyPastATolerance) {
  const auto passed = [](double error, std::optional<double> tolerance) {
    return Report{.verification = Verification{.error = error, .tolerance = tolerance}}.passed();
  };
  EXPECT_TRUE(Report().passed());
  EXPECT_TRUE(passed(kInfinity, std::nullopt));
  EXPECT_TRUE(passed(0.01, 0.01));
  EXPECT_FALSE(passed(0.011, 0.01));
  EXPECT_FALSE(passed(std::nan(""), 0.01));
}

}  // namespace
}  // namespace mezzo::onnx
