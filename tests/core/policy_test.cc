#include "mezzo/policy.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "core/decision.h"
#include "core/files.h"
#include "core/op_table.h"
#include "core/weight_type.h"
#include "mezzo/error.h"

namespace mezzo {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

OpClass class_of(const Policy& policy, std::string_view op, Dtype dtype = Dtype::bf16,
                 std::string_view scope = "") {
  return OpPolicy(policy, op, dtype).decide(scope).op_class;
}

TEST(DefaultPolicy, ClassifiesEveryKnownOpOnce) {
  std::string previous;
  for (const KnownOp& op : known_ops()) {
    EXPECT_NE(op.name, previous);
    EXPECT_FALSE(OpPolicy({}, op.name, Dtype::fp16).decide("").unknown) << op.name;
    previous = op.name;
  }
}

TEST(DefaultPolicy, GuardsTheRangeOnlyInFp16) {
  EXPECT_EQ(class_of({}, "aten::exp", Dtype::fp16), OpClass::fp32);
  EXPECT_EQ(class_of({}, "aten::exp", Dtype::bf16), OpClass::follow);
}

TEST(Policy, AFamilyCoversBothFrameworks) {
  const Policy policy = Policy::parse(R"(fp32 = ["matmul", "gelu"])");
  for (const char* op : {"aten::linear", "aten::addmm", "onnx::Gemm", "aten::gelu", "onnx::Gelu"}) {
    EXPECT_EQ(class_of(policy, op), OpClass::fp32) << op;
  }
  EXPECT_EQ(class_of(policy, "aten::conv2d"), OpClass::low);
}

TEST(Policy, AnOpsOwnNameWinsOverItsFamilyInEitherOrder) {
  for (const char* text :
       {"fp32 = ['matmul']\nlow = ['aten::bmm']", "low = ['aten::bmm']\nfp32 = ['matmul']"}) {
    EXPECT_EQ(class_of(Policy::parse(text), "aten::bmm"), OpClass::low);
    EXPECT_EQ(class_of(Policy::parse(text), "aten::mm"), OpClass::fp32);
  }
}

TEST(Policy, TheUsersGeneralListWinsOverTheBuiltInListOfAFormat) {
  EXPECT_EQ(class_of(Policy::parse("follow = ['exp']"), "aten::exp", Dtype::fp16), OpClass::follow);
}

TEST(Policy, TheLastMatchingRuleWins) {
  const Policy policy = Policy::parse(R"(
    [[rule]]
    scope = "encoder"
    class = "fp32"
    [[rule]]
    op = "aten::conv?d"
    scope = "encoder.*.stem"
    class = "low")");
  EXPECT_EQ(class_of(policy, "aten::conv2d", Dtype::bf16, "encoder.0.stem"), OpClass::low);
  EXPECT_EQ(class_of(policy, "aten::conv2d", Dtype::bf16, "encoder.0.head"), OpClass::fp32);
  EXPECT_EQ(class_of(policy, "aten::linear", Dtype::bf16, "encoder.0.stem"), OpClass::fp32);
  EXPECT_EQ(class_of(policy, "aten::linear", Dtype::bf16, "encoder2"), OpClass::low);
  EXPECT_EQ(class_of(policy, "aten::view", Dtype::bf16, "encoder"), OpClass::follow);
}

TEST(Policy, Version1StillOpensWhole) {
  const Policy policy = Policy::load(MEZZO_FIXTURES "/policy_v1.toml");
  EXPECT_EQ(class_of(policy, "onnx::Resize"), OpClass::fp32);
  EXPECT_EQ(class_of(policy, "aten::gelu"), OpClass::mixed);
  EXPECT_EQ(class_of(policy, "aten::tan"), OpClass::banned);
  EXPECT_FALSE(OpPolicy(policy, "mylib::fused", Dtype::bf16).decide("").unknown);
  EXPECT_EQ(on_unknown(policy), OnUnknown::error);
  EXPECT_EQ(class_of(policy, "aten::sigmoid", Dtype::fp16), OpClass::fp32);
  EXPECT_EQ(class_of(policy, "aten::sigmoid", Dtype::bf16), OpClass::follow);
  EXPECT_EQ(class_of(policy, "aten::exp", Dtype::bf16), OpClass::fp32);
  EXPECT_EQ(class_of(policy, "aten::linear", Dtype::bf16, "lm_head.dense"), OpClass::fp32);
  const OpPolicy gelu(policy, "onnx::Gelu", Dtype::bf16);
  EXPECT_EQ(gelu.decide("", [](auto) { return "none"; }).op_class, OpClass::fp32);
  EXPECT_EQ(gelu.decide("", [](auto) { return "tanh"; }).op_class, OpClass::mixed);
  const Decision bmm = OpPolicy(policy, "aten::bmm", Dtype::bf16).decide("");
  EXPECT_EQ(bmm.accumulate, Width::low);
  EXPECT_EQ(bmm.output, Width::fp32);
}

TEST(Policy, ExplainsWithTheLineThatDecided) {
  const Policy policy = Policy::load(MEZZO_FIXTURES "/policy_v1.toml");
  EXPECT_THAT(policy.explain("aten::cumsum", Dtype::bf16), HasSubstr("policy_v1.toml:4"));
  EXPECT_THAT(policy.explain("aten::bmm", Dtype::bf16), HasSubstr(R"("low" is unused)"));
  EXPECT_THAT(policy.explain("aten::mm", Dtype::bf16, "lm_head"),
              HasSubstr("fp32, because of rule 1"));
}

TEST(Policy, ReadsFilesAsPeopleSaveThem) {
  for (const char* text :
       {"\xEF\xBB\xBF[fp16]\r\nlow = [\"gelu\"]\r\n", "[FP16]\nlow = ['gelu']",
        "[half]\nlow = 'gelu'", "[float16]\nLOW = [' GELU ']", "fp16.low = ['aten::gelu_']"}) {
    EXPECT_EQ(class_of(Policy::parse(text), "aten::gelu", Dtype::fp16), OpClass::low) << text;
    EXPECT_EQ(class_of(Policy::parse(text), "aten::gelu", Dtype::bf16), OpClass::follow) << text;
  }
  EXPECT_EQ(class_of(Policy::parse("[bfloat16]\nFloat32 = ['gelu']"), "aten::gelu"), OpClass::fp32);
}

TEST(Policy, AMistakeGetsItsLineAndACure) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"[fp16]\nfp32 = [\n'sofmax']",
       R"(:3: unknown op "sofmax" in [fp16].fp32; did you mean "softmax"?)"},
      {"fp32 = ['aten::cumsun']", R"(did you mean "aten::cumsum"?)"},
      {"fp32 = ['atne::mm']", R"(did you mean "aten::mm"?)"},
      {"fp32 = ['aten::add.Tensor']", R"(did you mean "aten::add"?)"},
      {"fp32 = ['torch.nn.functional.gelu']", R"(did you mean "gelu"?)"},
      {"fp32 = ['conv*']", "a glob belongs in"},
      {"fp32 = ['aten::view']", "never cast"},
      {"fp32 = [3]", "takes names in quotes"},
      {"\nfolow = []", R"(:2: unknown key "folow"; did you mean "follow"?)"},
      {"[[rules]]\nclass = 'low'", R"(did you mean "rule"?)"},
      {"[fp16]\nunknown = 'warn'", "move it above"},
      {"fp16 = ['gelu']", "go in low"},
      {"[fp16]\n[half]", "twice"},
      {"low = ['exp']\n\nfp32 = ['exp']",
       R"(:3: "exp" is in fp32, but "exp" is in low (<string>:1))"},
      {"low = ['linear']\nfp32 = ['aten::linear']", "keep it in one list"},
      {"\nlow = [matmul]", "<string>:2: "},
      {"[[rule]]\nscope = 'head'", "changes nothing"},
      {"[[rule]]\nclass = 'half'", R"(:2: "half" is not a value of class; did you mean "low"?)"},
      {"[[rule]]\nop = 'aten::zzz*'\nclass = 'low'", "matches no op"},
      {"[[rule]]\nwhen = 3\nclass = 'low'", "when is a table"},
      {"unknown = 'eror'", R"(did you mean "error"?)"},
      {"new_key = 1\nversion = 3", "upgrade mezzo"},
      {"\xFF\xFEl", "UTF-16"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_THAT([&] { Policy::parse(text); }, ThrowsMessage<InputError>(HasSubstr(message)));
  }
}

TEST(Policy, ADamagedFileIsAnInputErrorOrSavesAndLoadsAgain) {
  const std::string whole = read_file(MEZZO_FIXTURES "/policy_v1.toml");
  EXPECT_TRUE(rc::check([&] {
    std::string text = whole;
    const size_t place =
        *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<size_t>(0, text.size()));
    text.replace(place, *rc::gen::inRange<size_t>(0, 12),
                 *rc::gen::element("", "\n", "1", "[]", "#"));
    std::optional<Policy> policy;
    try {
      policy = Policy::parse(text);
    } catch (const InputError& error) {
      RC_ASSERT(std::string_view(error.what()).starts_with("<string>:"));
      return;
    }
    RC_ASSERT(Policy::parse(policy->changes()->toml) == *policy);
  }));
}

TEST(WeightType, IsFp32WhereItsOpComputesInFp32) {
  const Policy policy = Policy::parse("[[rule]]\nop = 'matmul'\nscope = 'head'\nclass = 'fp32'");
  const auto type = [&](const std::vector<std::string>& classes, const char* path, int dimensions) {
    return weight_type(policy, Dtype::fp16, classes, path, dimensions);
  };
  EXPECT_EQ(type({"Linear"}, "body.weight", 2), Dtype::fp16);
  EXPECT_EQ(type({"Linear"}, "head.bias", 1), Dtype::fp32);
  EXPECT_EQ(type({"MyProjection"}, "head.weight", 2), Dtype::fp32);
  EXPECT_EQ(type({"MyNorm", "LayerNorm"}, "body.weight", 1), Dtype::fp32);
}

}  // namespace
}  // namespace mezzo
