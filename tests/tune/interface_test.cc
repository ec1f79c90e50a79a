// <mezzo/onnx.h> as a program uses it.

#include <gtest/gtest.h>
#include <onnx/defs/parser.h>

#include "core/files.h"
#include "data/feed_files.h"
#include "mezzo/onnx.h"

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;

using Interface = FeedFiles;

TEST_F(Interface, ConvertsVerifiesAndRestores) {
  const fs::path original = folder() / "original.onnx";
  const fs::path converted = folder() / "converted.onnx";
  ::onnx::ModelProto model;
  const std::string text = read_file(MEZZO_FIXTURES "/../onnx/cases/needs_data_overflow.onnxtxt");
  ASSERT_TRUE(::onnx::OnnxParser::Parse(model, text.c_str()).IsOK());
  write_file_atomically(original, model.SerializeAsString());

  EXPECT_EQ(plan(original).nodes.size(), 4);
  EXPECT_FALSE(fs::exists(converted));
  EXPECT_EQ(convert_file(original, converted).conversion.value_or(Conversion()).casts, 2);

  int samples = 0;
  const VerifyOptions options = {.values = {{"x", 2}}, .progress = [&](auto) { ++samples; }};
  const Report overflowed = verify(original, converted, options);
  EXPECT_FALSE(overflowed.passed());
  EXPECT_EQ(overflowed.verification.value_or(Verification()).first_overflow, "g");
  EXPECT_EQ(samples, 3);  // The original, the conversion, and that with sums in fp16.

  EXPECT_TRUE(restore_file(converted, converted).empty());
  EXPECT_TRUE(verify(original, converted, options).passed());
  EXPECT_THROW(plan(folder() / "absent.onnx"), fs::filesystem_error);
  EXPECT_THROW(plan(original, {.dtype = Dtype::fp32}), InputError);
}

}  // namespace
}  // namespace mezzo::onnx
