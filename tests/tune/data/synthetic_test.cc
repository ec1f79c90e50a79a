#include <cmath>
#include <cstring>
#include <set>

#include "feed_files.h"
#include "onnx/io/elements.h"
#include "tune/data/feeds.h"

namespace mezzo::onnx {
namespace {

using namespace element;
using ::testing::ElementsAre;
using ::testing::Key;
using Inputs = std::vector<Input>;
using Shapes = std::map<std::string, std::vector<int64_t>>;

// A dimension that starts with "=" is fixed.
Input declare(const std::string& name, int type, const std::vector<std::string>& dimensions) {
  std::vector<Dimension> shape;
  shape.reserve(dimensions.size());
  for (const std::string& text : dimensions) {
    shape.push_back(text.starts_with('=') ? Dimension{.size = std::stoll(text.substr(1))}
                                          : Dimension{.name = text});
  }
  return {.name = name, .type = type, .shape = shape};
}

Shapes shapes_of(const Inputs& inputs, const Shapes& given = {}) {
  const std::vector<Sample> samples = synthetic_samples(inputs, given, {});
  Shapes shapes;
  for (const auto& [name, arrays] : samples.at(0)) shapes[name] = arrays.at(0).shape;
  return shapes;
}

std::string bytes_of(const Input& input, const std::map<std::string, double>& values = {}) {
  return synthetic_samples(Inputs{input}, {}, values).at(0).at(input.name).at(0).bytes;
}

TEST(Synthetic, FloatsAreStandardNormal) {
  std::vector<float> values(100000);
  const std::string bytes = bytes_of(declare("x", kFloat, {"=100000"}));
  ASSERT_EQ(bytes.size(), 400000);
  std::memcpy(values.data(), bytes.data(), bytes.size());
  for (const double limit : {-2.0, -1.0, 0.0, 0.5, 2.0}) {
    const auto below = std::ranges::count_if(values, [&](float x) { return x < limit; });
    EXPECT_NEAR(static_cast<double>(below) / 1e5, std::erfc(-limit / std::sqrt(2)) / 2, 0.006);
  }
}

// The numbers come from SplitMix64 and the sum of twelve, written out in Python.
TEST(Synthetic, IsTheSameEverywhereAndDiffersBetweenSamplesAndInputs) {
  const Inputs inputs = {declare("y", kFloat, {"=2"}), declare("x", kFloat, {"=2"})};
  const std::vector<Sample> samples = synthetic_samples(inputs, {}, {});
  ASSERT_EQ(samples.size(), 4);
  EXPECT_EQ(samples[0].at("x")[0].bytes, raw<float>({-0.9690933227539062F, 0.6153640747070312F}));
  EXPECT_NE(samples[0].at("x")[0].bytes, samples[1].at("x")[0].bytes);
  EXPECT_NE(samples[0].at("x")[0].bytes, samples[0].at("y")[0].bytes);
}

TEST(Synthetic, EachTypeGetsHarmlessValues) {
  const std::string integers = bytes_of(declare("x", kInt8, {"=64"}));
  EXPECT_THAT(std::set<char>(integers.begin(), integers.end()), ElementsAre(0, 1));
  EXPECT_EQ(bytes_of(declare("x", kBool, {"=2"})), "\1\1");
  EXPECT_EQ(bytes_of(declare("attention_mask", kInt64, {"=2"})), raw<int64_t>({1, 1}));
  EXPECT_EQ(bytes_of(declare("PixelMask", kFloat, {})), raw<float>({1}));
  EXPECT_EQ(bytes_of(declare("x", kInt4, {"=3"})), std::string(2, '\0'));
  const auto samples = synthetic_samples(Inputs{declare("x", kString, {"=2"})}, {}, {});
  ASSERT_EQ(samples.size(), 1);
  EXPECT_THAT(samples[0].at("x")[0].strings, ElementsAre("mezzo", "mezzo"));
}

TEST(Synthetic, AValueFillsAnInputIfItFits) {
  const Input mask = declare("mask", kInt8, {"=2"});
  EXPECT_EQ(bytes_of(mask, {{"mask", -3}}), "\xFD\xFD");
  EXPECT_EQ(bytes_of(declare("x", kFloat, {}), {{"x", 0.1}}), raw<float>({0.1F}));
  EXPECT_REFUSED(bytes_of(mask, {{"mask", 128}}), "--value mask=128: the number does not fit");
  EXPECT_REFUSED(bytes_of(mask, {{"mask", 0.5}}), "does not fit");
  EXPECT_REFUSED(bytes_of(declare("x", kFloat, {}), {{"x", 1e39}}), "does not fit");
  EXPECT_REFUSED(bytes_of(mask, {{"maks", 1}}), R"(did you mean "mask"?)");
}

TEST(Synthetic, LeavesDefaultsAloneUnlessNamedAndGivesSequencesTwoTensors) {
  Inputs inputs = {declare("s", kFloat, {}), declare("w", kFloat, {})};
  inputs[0].sequence = true;
  inputs[1].has_default = true;
  const Sample sample = synthetic_samples(inputs, {}, {}).at(0);
  EXPECT_THAT(sample, ElementsAre(Key("s")));
  EXPECT_EQ(sample.at("s").size(), 2);
  EXPECT_TRUE(synthetic_samples(inputs, {}, {{"w", 1}}).at(0).contains("w"));
  EXPECT_REFUSED(shapes_of({{.name = "table"}}), R"(cannot feed input "table")");
}

TEST(Synthetic, OpenDimensionsGetUsualSizesAndOneSizeForEachName) {
  EXPECT_EQ(shapes_of({declare("image", kFloat, {"", "", "h", ""}),
                       declare("ids", kInt64, {"", "", "", "=5"}),
                       declare("rows", kFloat, {"h", "batch-size"})}),
            (Shapes{{"image", {1, 3, 64, 64}}, {"ids", {1, 16, 16, 5}}, {"rows", {64, 16}}}));
}

TEST(Synthetic, GivenSizesReachOtherInputsAndFormulas) {
  const Inputs inputs = {declare("mask", kInt64, {"batch", "past + seq"}),
                         declare("ids", kInt64, {"batch", "seq"}),
                         declare("key", kFloat, {"2*batch - 1", "past"})};
  EXPECT_EQ(shapes_of(inputs), (Shapes{{"mask", {1, 32}}, {"ids", {1, 16}}, {"key", {1, 16}}}));
  EXPECT_EQ(shapes_of(inputs, {{"ids", {3, 5}}, {"past", {0}}}),
            (Shapes{{"mask", {3, 5}}, {"ids", {3, 5}}, {"key", {5, 0}}}));
  EXPECT_EQ(shapes_of(inputs, {{"mask", {2, 9}}, {"seq", {1}}}),
            (Shapes{{"mask", {2, 9}}, {"ids", {2, 1}}, {"key", {3, 8}}}));
}

TEST(Synthetic, RefusesShapesThatCannotBeRight) {
  const Inputs inputs = {declare("x", kFloat, {"batch", "=3", "batch - 1"})};
  EXPECT_REFUSED(shapes_of({{.name = "x", .type = kFloat}}), "--shape x=1x128");
  EXPECT_REFUSED(shapes_of(inputs, {{"bacth", {1}}}), R"(did you mean "batch"?)");
  EXPECT_REFUSED(shapes_of(inputs, {{"batch", {1, 2}}}), "expected one size");
  EXPECT_REFUSED(shapes_of(inputs, {{"x", {1, 4, 1}}}), "[batch, 3, batch - 1], got [1, 4, 1]");
  EXPECT_REFUSED(shapes_of(inputs, {{"x", {-1, 3, 1}}}), "negative");
  EXPECT_REFUSED(shapes_of(inputs, {{"batch", {0}}}), "comes to -1");
  EXPECT_REFUSED(shapes_of(inputs, {{"batch", {100000}}}), "too large");
  EXPECT_REFUSED(shapes_of(inputs, {{"x", {INT64_MAX, 3, INT64_MAX}}}), "too large");
}

}  // namespace
}  // namespace mezzo::onnx
