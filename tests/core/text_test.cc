#include "core/text.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <regex>
#include <string>

namespace mezzo {
namespace {

TEST(Glob, AgreesWithRegularExpressions) {
  const auto text_of = [](const std::string& alphabet) {
    return *rc::gen::resize(8, rc::gen::container<std::string>(rc::gen::elementOf(alphabet)));
  };
  EXPECT_TRUE(rc::check([&] {
    const std::string glob = text_of("ab*?");
    const std::string text = text_of("ab");
    std::string pattern;
    for (const char c : glob) pattern += c == '*' ? ".*" : std::string(1, c == '?' ? '.' : c);
    RC_ASSERT(glob_matches(glob, text) == std::regex_match(text, std::regex(pattern)));
  }));
}

TEST(Closest, ForgivesASlipButNotAnotherWord) {
  const std::vector<std::string> names = {"softmax", "softplus", "sum"};
  EXPECT_EQ(closest("sofmax", names), "softmax");
  EXPECT_EQ(closest("SoftMax", names), "softmax");
  EXPECT_EQ(closest("smu", names), "sum");
  EXPECT_EQ(closest("attention", names), std::nullopt);
}

}  // namespace
}  // namespace mezzo
