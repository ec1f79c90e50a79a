#include "tune/data/feeds.h"

#include <cmath>

#include "feed_files.h"
#include "onnx/io/elements.h"

namespace mezzo::onnx {
namespace {

using namespace element;
using namespace std::string_literals;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Key;
using Inputs = std::vector<Input>;

template <typename T>
Array vector_of(int type, const std::vector<T>& values) {
  return {.type = type, .shape = {std::ssize(values)}, .bytes = raw(values)};
}

template <typename T>
std::string fed_as(int type, int from, const std::vector<T>& values) {
  const Inputs inputs = {{.name = "x", .type = type}};
  const Array x = conform({{"x", {vector_of(from, values)}}}, inputs, "f").at("x").at(0);
  EXPECT_EQ(x.type, type);
  return x.bytes;
}

TEST(Conform, FloatingTypesAlwaysConvert) {
  EXPECT_EQ(fed_as<double>(kFloat, kDouble, {0.1, -2}), raw<float>({0.1F, -2}));
  EXPECT_EQ(fed_as<uint16_t>(kFloat, kFloat16, {0x3E00, 0xFBFF}), raw<float>({1.5, -65504}));
  EXPECT_EQ(fed_as<uint16_t>(kDouble, kBfloat16, {0x3FC0}), raw<double>({1.5}));
  EXPECT_EQ(fed_as<float>(kFloat16, kFloat, {0.1F}), raw<uint16_t>({0x2E66}));
  EXPECT_EQ(fed_as<double>(kFloat, kDouble, {}), "");
}

TEST(Conform, OtherTypesConvertIfNoValueIsLost) {
  EXPECT_EQ(fed_as<int64_t>(kInt32, kInt64, {INT32_MIN, 7}), raw<int32_t>({INT32_MIN, 7}));
  EXPECT_EQ(fed_as<int64_t>(kBool, kInt64, {1, 0}), "\1\0"s);
  EXPECT_EQ(fed_as<uint8_t>(kFloat, kBool, {1, 0}), raw<float>({1, 0}));
  EXPECT_EQ(fed_as<double>(kInt64, kDouble, {-0x1p63, 3}), raw<int64_t>({INT64_MIN, 3}));
  EXPECT_EQ(fed_as<int8_t>(kInt4, kInt8, {-8, 7, -1}), "\x78\x0F");
  EXPECT_EQ(fed_as<int8_t>(kUint2, kInt8, {0, 1, 2, 3, 1}), "\xE4\x01");
}

TEST(Conform, NamesTheValueThatWouldBeLost) {
  EXPECT_REFUSED(fed_as<float>(kInt64, kFloat, {1, 1.5}),
                 R"(f: input "x": expected int64, got float32 with the value 1.5)");
  EXPECT_REFUSED(fed_as<double>(kInt64, kDouble, {0x1p63}), "9223372036854775808");
  EXPECT_REFUSED(fed_as<float>(kInt32, kFloat, {NAN}), "nan");
  EXPECT_REFUSED(fed_as<int8_t>(kUint64, kInt8, {-1}), "value -1");
  EXPECT_REFUSED(fed_as<int32_t>(kBool, kInt32, {2}), "value 2");
  EXPECT_REFUSED(fed_as<int32_t>(kFloat, kInt32, {16777217}), "value 16777217");
  EXPECT_REFUSED(fed_as<int32_t>(kFloat16, kInt32, {2049}), "value 2049");
  EXPECT_REFUSED(fed_as<uint64_t>(kDouble, kUint64, {UINT64_MAX}), "18446744073709551615");
  EXPECT_REFUSED(fed_as<float>(kString, kFloat, {1}), "expected string, got float32");
  EXPECT_REFUSED(fed_as<double>(kFloat, kComplex64, {1}), "expected float32, got complex64");
}

TEST(Conform, ChecksNames) {
  const Inputs inputs = {{.name = "input_ids", .type = kUint8},
                         {.name = "cache", .type = kFloat, .optional = true},
                         {.name = "weight", .type = kFloat, .has_default = true}};
  const Array ids = vector_of<uint8_t>(kUint8, {1});
  EXPECT_THAT(conform({{"input_ids", {ids}}, {"cache", {}}}, inputs, "f"),
              ElementsAre(Key("input_ids")));
  EXPECT_REFUSED(conform({}, inputs, "f"), R"(f: input "input_ids" is missing)");
  EXPECT_REFUSED(conform({{"input_id", {ids}}}, inputs, "f"), R"(did you mean "input_ids"?)");
  EXPECT_REFUSED(conform({{"input_ids", {ids, ids}}}, inputs, "f"), "expected one tensor");
  EXPECT_REFUSED(conform({}, Inputs{{.name = "table"}}, "f"), R"(cannot feed input "table")");
}

TEST(Conform, ChecksRankAndFixedSizesButNotNamedOnes) {
  const std::vector<Dimension> shape = {{.name = "n"}, {.name = "n"}, {.size = -1}, {.size = 2}};
  const Inputs inputs = {{.name = "x", .type = kUint8, .shape = shape}};
  const auto feed = [&](const std::vector<int64_t>& sizes, const std::string& bytes) {
    conform({{"x", {{.type = kUint8, .shape = sizes, .bytes = bytes}}}}, inputs, "f");
  };
  feed({1, 2, 1, 2}, "abcd");
  EXPECT_REFUSED(feed({2, 2}, "abcd"), "expected the shape [n, n, ?, 2], got [2, 2]");
  EXPECT_REFUSED(feed({1, 1, 1, 4}, "abcd"), "got [1, 1, 1, 4]");
  EXPECT_REFUSED(feed({1, 2, 1, 2}, "abc"), "expected 4 bytes");
}

ZipEntry letter(const std::string& name, const std::string& value) {
  return {.name = name + ".npy", .contents = npy("|u1", "()", value)};
}

std::string letters(const Arrays& arrays) {
  std::string text;
  for (const Array& array : arrays) text += array.bytes;
  return text;
}

// Protobuf's wire format, for numbers and lengths below 128.
std::string number_field(int field, int value) {
  return {static_cast<char>(field << 3), static_cast<char>(value)};
}

std::string bytes_field(int field, const std::string& bytes) {
  return std::string{static_cast<char>((field << 3) | 2), static_cast<char>(bytes.size())} + bytes;
}

std::string letter_tensor(const std::string& value, const std::string& name = "") {
  return number_field(2, kUint8) + bytes_field(8, name) + bytes_field(9, value);
}

class ReadSamples : public FeedFiles {
 protected:
  Inputs inputs = {{.name = "x", .type = kUint8}};
};

TEST_F(ReadSamples, AFolderIsReadInNaturalOrder) {
  for (const std::string n : {"10", "2", "003"})
    write("s" + n + ".npz", zip({letter("x", n.substr(n.size() - 1))}));
  write("._s2.npz", "junk");
  write("README", "junk");
  std::string order;
  for (const Sample& sample : read_samples(folder(), inputs)) order += letters(sample.at("x"));
  EXPECT_EQ(order, "230");
}

TEST_F(ReadSamples, ASequenceIsNumberedEntries) {
  inputs = {{.name = "a/s", .type = kUint8, .sequence = true}};
  std::vector<ZipEntry> entries;
  for (int i = 10; i >= 0; --i) {
    entries.push_back(letter(std::format("a/s/{}", i), {static_cast<char>('a' + i)}));
  }
  const auto read = [&] { return read_samples(write("a.npz", zip(entries)), inputs).at(0); };
  EXPECT_EQ(letters(read().at("a/s")), "abcdefghijk");
  entries = {letter("a/s/0", "a"), letter("a/s/2", "c")};
  EXPECT_REFUSED(read(), R"(no gap, got "a/s/2")");
  entries = {letter("a/s", "a")};
  EXPECT_REFUSED(read(), R"(expected the entries "a/s/0")");
}

TEST_F(ReadSamples, SaysWhyAPathIsNotData) {
  const std::string pointer = "version https://git-lfs.github.com/spec/v1\n";
  EXPECT_REFUSED(read_samples(folder(), inputs), "the folder has no .npz files");
  EXPECT_REFUSED(read_samples(folder() / "a.npz", inputs), "a.npz: no such file");
  EXPECT_REFUSED(read_samples(write("a.npy", npy("|u1", "()", "a")), inputs), "np.savez(");
  EXPECT_REFUSED(read_samples(write("a.npz", pointer), inputs), "git lfs pull");
  EXPECT_REFUSED(read_samples(write("a.npz", ""), inputs), "the file is empty");
  EXPECT_REFUSED(read_samples(write("a.csv", "1,2"), inputs), "not an .npz file");
  EXPECT_REFUSED(read_samples(write("a.npz", zip({})), inputs), R"(a.npz: input "x" is missing)");
  EXPECT_REFUSED(read_samples(write("a.npz", zip({letter("x", "")})), inputs),
                 R"(a.npz: entry "x")");
  EXPECT_REFUSED(read_samples(write("b/input_0.pb", pointer).parent_path(), inputs),
                 "git lfs pull");
}

TEST_F(ReadSamples, TestDataGoesByNameOrElseByPosition) {
  inputs = {{.name = "w", .type = kUint8, .has_default = true},
            {.name = "x", .type = kUint8},
            {.name = "y", .type = kUint8}};
  write("test_data_set_2/input_0.pb", letter_tensor("a"));
  write("test_data_set_2/input_1.pb", letter_tensor("b", "other"));
  write("test_data_set_2/output_0.pb", "junk");
  write("test_data_set_10/input_0.pb", letter_tensor("c", "y"));
  write("test_data_set_10/input_1.pb", letter_tensor("d", "x"));
  std::string order;
  for (const Sample& sample : read_samples(folder(), inputs)) {
    order += letters(sample.at("x")) + letters(sample.at("y"));
  }
  EXPECT_EQ(order, "abdc");
  EXPECT_EQ(read_samples(folder() / "test_data_set_2/", inputs).size(), 1);
  write("test_data_set_2/input_2.pb", letter_tensor("e"));
  EXPECT_REFUSED(read_samples(folder(), inputs), "input_2.pb: there is no input number 2");
}

TEST_F(ReadSamples, TestDataHoldsSequencesAndOptionals) {
  inputs = {{.name = "s", .type = kUint8, .sequence = true},
            {.name = "o", .type = kUint8, .optional = true},
            {.name = "os", .type = kUint8, .sequence = true, .optional = true},
            {.name = "none", .type = kUint8, .optional = true}};
  write("input_0.pb", number_field(2, 1) + bytes_field(3, letter_tensor("a")) +
                          bytes_field(3, letter_tensor("b")));
  write("input_1.pb", number_field(2, 1) + bytes_field(3, letter_tensor("c")));
  write("input_2.pb", number_field(2, 3) + bytes_field(5, ""));
  write("input_3.pb", bytes_field(1, "none"));
  const Sample sample = read_samples(folder(), inputs).at(0);
  EXPECT_EQ(letters(sample.at("s")), "ab");
  EXPECT_EQ(letters(sample.at("o")), "c");
  EXPECT_THAT(sample.at("os"), IsEmpty());
  EXPECT_FALSE(sample.contains("none"));
  write("input_0.pb", letter_tensor("a"));
  EXPECT_REFUSED(read_samples(folder(), inputs), R"(expected a SequenceProto for input "s")");
}

TEST_F(ReadSamples, TestDataMayUseTheTypedFields) {
  const auto read = [&](int type, int count, int field, const std::string& packed) {
    inputs[0].type = type;
    write("input_0.pb",
          number_field(1, count) + number_field(2, type) + bytes_field(field, packed));
    return read_samples(folder(), inputs).at(0).at("x").at(0);
  };
  EXPECT_EQ(read(kComplex64, 1, 4, raw<float>({1, 2})).bytes, raw<float>({1, 2}));
  EXPECT_EQ(read(kDouble, 1, 10, raw<double>({0.1})).bytes, raw<double>({0.1}));
  EXPECT_EQ(read(kInt64, 2, 7, "\5\6").bytes, raw<int64_t>({5, 6}));
  EXPECT_EQ(read(kUint32, 2, 11, "\5\6").bytes, raw<uint32_t>({5, 6}));
  EXPECT_EQ(read(kFloat16, 1, 5, "\x80\x78").bytes, raw<uint16_t>({0x3C00}));
  EXPECT_EQ(read(kInt4, 3, 5, "\x21\x03").bytes, "\x21\x03");
  EXPECT_THAT(read(kString, 1, 6, "word").strings, ElementsAre("word"));
  EXPECT_REFUSED(read(kInt64, 3, 7, "\5\6"), "expected 24 bytes");
  EXPECT_REFUSED(read(kInt64, 1, 7, "\xFF"), "expected a TensorProto");
}

}  // namespace
}  // namespace mezzo::onnx
