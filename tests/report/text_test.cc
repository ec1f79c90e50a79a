#include <gtest/gtest.h>

#include <limits>
#include <string>

#include "report/figures.h"
#include "report/printable.h"

namespace mezzo::report {
namespace {

TEST(Printable, LeavesTextInAnyScriptAlone) {
  EXPECT_EQ(printable("/层.0/é \\ 🙂"), "/层.0/é \\ 🙂");
}

TEST(Printable, SpellsOutControlCharacters) {
  EXPECT_EQ(printable(std::string("a\n\r\t\x1b[2J\x7f") + '\0'), R"(a\n\r\t\x1b[2J\x7f\x00)");
  EXPECT_EQ(printable("\xc2\x9b"), R"(\u009b)");
  EXPECT_EQ(printable(std::string{'\xe2', '\x80', '\xae'}), R"(\u202e)");
}

TEST(Printable, SpellsOutBytesThatAreNotUtf8) {
  EXPECT_EQ(printable("\xff<"), R"(\xff<)");
  EXPECT_EQ(printable("\xe2\x82"), R"(\xe2\x82)");                  // Cut short.
  EXPECT_EQ(printable("\xc0\xbc"), R"(\xc0\xbc)");                  // An overlong "<".
  EXPECT_EQ(printable("\xed\xa0\x80"), R"(\xed\xa0\x80)");          // A surrogate.
  EXPECT_EQ(printable("\xf4\x90\x80\x80"), R"(\xf4\x90\x80\x80)");  // Past U+10FFFF.
}

TEST(Abridged, KeepsBothEndsAndWholeCharacters) {
  EXPECT_EQ(abridged("αβγδεζηθι", 9), "αβγδεζηθι");
  EXPECT_EQ(abridged("αβγδεζηθικ", 9), "αβ...ηθικ");
}

TEST(Figures, GroupsThousands) {
  EXPECT_EQ(grouped(999), "999");
  EXPECT_EQ(grouped(-123456), "-123,456");
  EXPECT_EQ(counted(1, "node"), "1 node");
  EXPECT_EQ(counted(1234567, "node"), "1,234,567 nodes");
}

TEST(Figures, PicksTheUnitAfterRounding) {
  EXPECT_EQ(byte_size(999), "999 B");
  EXPECT_EQ(byte_size(999'999), "1.0 MB");
  EXPECT_EQ(byte_size(2'500'000'000), "2.5 GB");
}

TEST(Figures, NeverRoundsAShareToAllOrNothing) {
  EXPECT_EQ(percent(1, 100'000), "<0.1%");
  EXPECT_EQ(percent(99'999, 100'000), ">99.9%");
  EXPECT_EQ(percent(3, 3), "100%");
  EXPECT_EQ(percent(0, 0), "0%");
}

TEST(Figures, WritesExponentsAsPeopleTypeThem) {
  EXPECT_EQ(scientific(0.002314), "2.31e-3");
  EXPECT_EQ(scientific(65504), "6.55e4");
  EXPECT_EQ(scientific(std::numeric_limits<double>::infinity()), "inf");
  EXPECT_EQ(shortest_scientific(0.01), "1e-2");
}

}  // namespace
}  // namespace mezzo::report
