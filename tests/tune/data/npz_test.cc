#include "tune/data/npz.h"

#include "feed_files.h"
#include "onnx/io/elements.h"
#include "tune/data/npy.h"

namespace mezzo::onnx {
namespace {

using namespace std::string_literals;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

// np.savez_compressed(file, x=np.array([[1, 2], [3, 4]], np.int16)), by numpy 2.4.
std::string written_by_numpy() {
  const std::string hex =
      "504b03042d00000008000000210000cadc6dffffffffffffffff05001400782e6e70790100100088000000000000"
      "004e000000000000009bec17ea1b10c9c850c650ad9e925a9c5ca46ea5a06e9369a4aea3a09e965f54529498179f"
      "5f94920a12774bcc294e058a17672416a402f91a463a0a469a3a0ab50a64032e460626066606160600504b01022d"
      "032d00000008000000210000cadc6d4e00000088000000050000000000000000000000800100000000782e6e7079"
      "504b0506000000000100010033000000850000000000";
  std::string bytes;
  for (size_t i = 0; i < hex.size(); i += 2) {
    bytes += static_cast<char>(std::stoi(hex.substr(i, 2), nullptr, 16));
  }
  return bytes;
}

TEST(Elements, NarrowTypesArePackedAndSizesNeverWrap) {
  EXPECT_EQ(byte_size(element::kInt4, 5), 3);
  EXPECT_EQ(byte_size(element::kUint2, 9), 3);
  EXPECT_EQ(byte_size(element::kComplex128, 9), 144);
  EXPECT_EQ(count_of(std::vector<int64_t>{INT64_MAX, INT64_MAX, 0}), 0);
  EXPECT_REFUSED(byte_size(element::kFloat, int64_t{1} << 62), "cannot hold");
  EXPECT_REFUSED(count_of(std::vector<int64_t>{1LL << 32, 1LL << 32}), "too many elements");
  EXPECT_REFUSED(count_of(std::vector<int64_t>{0, -1}), "negative");
}

TEST(Npy, EachNumpyTypeHasItsOnnxNumber) {
  const std::vector<std::tuple<std::string, size_t, int>> types = {
      {"|b1", 1, 9},  {"|i1", 1, 3},    {"<i2", 2, 5},  {"<i4", 4, 6},
      {"<i8", 8, 7},  {"|u1", 1, 2},    {"<u2", 2, 4},  {"<u4", 4, 12},
      {"<u8", 8, 13}, {"<f2", 2, 10},   {"<f4", 4, 1},  {"<f8", 8, 11},
      {"<c8", 8, 14}, {"<c16", 16, 15}, {"|V2", 2, 16}, {"<V2", 2, 16}};
  for (const auto& [descr, size, number] : types) {
    const Array array = parse_npy(npy(descr, "(3,)", std::string(3 * size, '\1')));
    EXPECT_EQ(array.type, number) << descr;
    EXPECT_EQ(array.bytes, std::string(3 * size, '\1')) << descr;
  }
}

TEST(Npy, ReadsScalarsEmptyArraysAndLaterVersions) {
  EXPECT_THAT(parse_npy(npy("|u1", "()", "a")).shape, IsEmpty());
  EXPECT_THAT(parse_npy(npy("<f4", "(2, 0, 3)", "", "True")).shape, ElementsAre(2, 0, 3));
  const std::string header = R"({"shape":(2L,),"fortran_order":False,"descr":"|u1"})";
  const std::string rest = raw<uint32_t>({static_cast<uint32_t>(header.size())}) + header + "ab";
  EXPECT_EQ(parse_npy("\x93NUMPY\2\0"s + rest).bytes, "ab");
  EXPECT_EQ(parse_npy("\x93NUMPY\3\0"s + rest).bytes, "ab");
  EXPECT_REFUSED(parse_npy("\x93NUMPY\4\0"s + rest), "version 1, 2 or 3, got 4");
}

TEST(Npy, GivesRowMajorLittleEndianData) {
  EXPECT_EQ(parse_npy(npy("|u1", "(2, 3, 2)", "agciekbhdjfl", "True")).bytes, "abcdefghijkl");
  EXPECT_EQ(parse_npy(npy(">i2", "(2, 2)", "aAcCbBdD", "True")).bytes, "AaBbCcDd");
  EXPECT_EQ(parse_npy(npy(">c8", "(1,)", "abcdefgh")).bytes, "dcbahgfe");
  EXPECT_EQ(parse_npy(npy("|b1", "(2,)", "\7\0"s)).bytes, "\1\0"s);
}

TEST(Npy, StringsLoseTheirPaddingAndBecomeUtf8) {
  const std::string text = raw<uint32_t>({'a', 0xE9, 0x20AC, 0x1F600, 'b', 0, 0, 0});
  EXPECT_THAT(parse_npy(npy("<U4", "(2,)", text)).strings,
              ElementsAre("a\xC3\xA9\xE2\x82\xAC\xF0\x9F\x98\x80", "b"));
  EXPECT_THAT(parse_npy(npy(">U1", "()", "\0\0\0z"s)).strings, ElementsAre("z"));
  EXPECT_THAT(parse_npy(npy("|S3", "(2,)", "a\0b\0\0\0"s)).strings, ElementsAre("a\0b"s, ""));
  EXPECT_REFUSED(parse_npy(npy("<U1", "()", raw<uint32_t>({0xD800}))), "U+D800");
}

TEST(Npy, RefusesTypesThatNoModelTakes) {
  EXPECT_REFUSED(parse_npy(npy("|O", "(2,)", "pickle")), "np.asarray(x, dtype=str)");
  EXPECT_REFUSED(parse_npy(npy("<M8[s]", "()", "12345678")), R"(numpy type "<M8[s]")");
  EXPECT_REFUSED(parse_npy(npy_with_header("{'descr': [('a', '<f4')], }", "")), "structured");
}

TEST(Npy, RefusesAHeaderThatLies) {
  EXPECT_REFUSED(parse_npy(npy("<f4", "(1000000000000,)", "abcd")), "but 4 bytes follow");
  EXPECT_REFUSED(parse_npy(npy("<f4", "(1,)", "abcde")), "but 5 bytes follow");
  // Times four, this is 4 modulo 2^64.
  EXPECT_REFUSED(parse_npy(npy("<f4", "(4611686018427387905,)", "abcd")), "but 4 bytes follow");
  EXPECT_REFUSED(parse_npy(npy("|u1", "(4294967296, 4294967296)", "")), "too many elements");
  EXPECT_REFUSED(parse_npy(npy("|u1", "(-1,)", "")), "expected a size");
  EXPECT_REFUSED(parse_npy(npy("<U0", "(1000000000000,)", "")), "numpy type");
  EXPECT_REFUSED(parse_npy("\x93NUMPY\2\0\xFF\xFF\xFF\xFF"s), "claims 4294967295 bytes");
}

using Npz = FeedFiles;

TEST_F(Npz, ReadsWhatNumpyCompressed) {
  const Array x = read_npz(write("a.npz", written_by_numpy())).at("x");
  EXPECT_THAT(x.shape, ElementsAre(2, 2));
  EXPECT_EQ(x.bytes, raw<int16_t>({1, 2, 3, 4}));
}

TEST_F(Npz, KeepsNamesAndLargeEntriesWhole) {
  std::string data;
  for (int i = 0; i < 300000; ++i) data += static_cast<char>(i % 251);
  const std::string file =
      zip({{.name = "a/"}, {.name = "a/b:0.npy.npy", .contents = npy("|u1", "(300000,)", data)}});
  const auto arrays = read_npz(write("a.npz", file));
  EXPECT_EQ(arrays.size(), 1);
  EXPECT_TRUE(arrays.at("a/b:0.npy").bytes == data);
}

TEST_F(Npz, AnAbsurdSizeIsAnErrorEvenIfTheHeaderAgrees) {
  const std::string header = npy("|u1", "(1125899906842624,)", "");
  const std::string file = zip({{.name = "x.npy",
                                 .contents = header + "abc",
                                 .claimed_size = header.size() + (1ULL << 50)}});
  EXPECT_REFUSED(read_npz(write("a.npz", file)), "cannot read the archive");
}

TEST_F(Npz, RefusesDamagedAndForeignArchives) {
  const ZipEntry x = {.name = "x.npy", .contents = npy("|u1", "(4,)", "data")};
  std::string file = zip({x});
  EXPECT_REFUSED(read_npz(write("a.npz", file.substr(0, 100))), "write it again with np.savez");
  file[file.find("data")] = 'D';
  EXPECT_REFUSED(read_npz(write("a.npz", file)), "CRC");
  EXPECT_REFUSED(read_npz(write("a.npz", zip({x, x}))), R"("x" is in it twice)");
  EXPECT_REFUSED(read_npz(write("a.npz", zip({{.name = "data.pkl"}}))), "not an .npy file");
}

// Any exception but InputError fails the test.
template <typename Read>
void read_mutants(const std::string& original, int count, Read read) {
  std::mt19937 random(count);
  const std::string likely = "0199(),'<>US\0\xFF"s;
  int refused = 0;
  for (int i = 0; i < count; ++i) {
    std::string bytes = original;
    for (auto edits = 1 + (random() % 3); edits > 0; --edits) {
      const size_t at = random() % bytes.size();
      const char c =
          random() % 2 == 0 ? static_cast<char>(random()) : likely[random() % likely.size()];
      // Most edits keep the length, or nothing after them would be reached.
      const size_t removed = random() % 4 == 0 ? random() % 3 : 1;
      bytes.replace(at, removed, 1, c);
    }
    if (random() % 16 == 0) bytes.resize(random() % bytes.size());
    try {
      read(bytes);
    } catch (const InputError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, count);
}

TEST(Npy, AMutantIsReadOrRefused) {
  read_mutants(npy(">i2", "(2, 3)", "aabbccddeeff", "True"), 5000, parse_npy);
  read_mutants(npy("<U2", "(2, 1)", raw<uint32_t>({'a', 0xE9, 'b', 0})), 5000, parse_npy);
}

TEST_F(Npz, AMutantIsReadOrRefused) {
  const auto read = [&](const std::string& bytes) {
    const auto path = write("a.npz", bytes);
    read_npz(path);
    std::filesystem::remove(path);
  };
  read_mutants(written_by_numpy(), 300, read);
  read_mutants(zip({{.name = "x.npy", .contents = npy("<f4", "(2,)", "abcdefgh")}}), 300, read);
}

}  // namespace
}  // namespace mezzo::onnx
