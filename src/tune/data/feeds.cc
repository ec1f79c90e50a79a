#include "tune/data/feeds.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <format>
#include <fstream>
#include <optional>
#include <system_error>
#include <utility>

#include "core/files.h"
#include "mezzo/error.h"
#include "tune/data/inputs.h"
#include "tune/data/npy.h"
#include "tune/data/npz.h"
#include "tune/data/test_data.h"

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAccepted =
    "an .npz file, a folder of them, or a folder of ONNX's test_data_set_* folders";
constexpr std::string_view kHowToSave = R"(np.savez("feeds.npz", **{input_name: array}))";
constexpr std::string_view kLfsPointer = "version https://git-lfs";

[[noreturn]] void fail(const fs::path& path, std::string_view cause) {
  throw InputError(std::format("{}: {}", path.string(), cause));
}

// The number in `name`, if that is all there is between `prefix` and `suffix`.
std::optional<std::size_t> number_between(std::string_view prefix, std::string_view name,
                                          std::string_view suffix) {
  if (!name.starts_with(prefix)) return std::nullopt;
  name.remove_prefix(prefix.size());
  std::size_t number = 0;
  const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), number);
  if (error != std::errc() || name.substr(end - name.data()) != suffix) return std::nullopt;
  return number;
}

// Pads each run of digits to the longest that a file's name can hold, so that 2 sorts before 10.
std::string natural_key(std::string_view name) {
  constexpr std::size_t kWidth = 255;
  std::string key;
  while (!name.empty()) {
    const std::size_t digits = std::min(name.find_first_not_of("0123456789"), name.size());
    if (digits > 0 && digits < kWidth) key.append(kWidth - digits, '0');
    const std::size_t length = std::max<std::size_t>(digits, 1);
    key += name.substr(0, length);
    name.remove_prefix(length);
  }
  return key;
}

// In natural order, and without hidden files, such as the "._a.npz" that macOS leaves.
std::vector<fs::path> list_folder(const fs::path& folder) {
  std::map<std::pair<std::string, std::string>, fs::path> sorted;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with('.')) sorted[{natural_key(name), name}] = entry.path();
  }
  std::vector<fs::path> paths;
  paths.reserve(sorted.size());
  for (auto& [key, path] : sorted) paths.push_back(std::move(path));
  return paths;
}

// A file's first bytes. Refuses what only stands in for a file.
std::string read_start(const fs::path& path) {
  if (!fs::exists(path)) fail(path, std::format("no such file or folder; give {}", kAccepted));
  if (!fs::is_regular_file(path)) fail(path, "not a regular file");
  std::ifstream file(path, std::ios::binary);
  if (!file) fail(path, "cannot read it: " + std::generic_category().message(errno));
  std::string start(kLfsPointer.size(), '\0');
  file.read(start.data(), std::ssize(start));
  start.resize(file.gcount());
  if (start == kLfsPointer) fail(path, "a git-lfs pointer, not the data; run `git lfs pull`");
  return start;
}

void require_zip(const fs::path& path) {
  const std::string start = read_start(path);
  if (start.starts_with("PK")) return;
  if (start.starts_with(kNpyMagic)) {
    fail(path, std::format("an .npy file does not name its input; save it with {}", kHowToSave));
  }
  fail(path, std::format("{}; give {}", start.empty() ? "the file is empty" : "not an .npz file",
                         kAccepted));
}

// Moves NAME/0, NAME/1 and so on out of `entries`, unless they are inputs in their own right.
Arrays take_sequence(std::map<std::string, Array>& entries, const std::string& name,
                     std::span<const Input> inputs) {
  const std::string prefix = name + "/";
  const auto is_part = [&](const std::string& key) {
    return number_between(prefix, key, "") && find_input(inputs, key) == nullptr;
  };
  Arrays arrays;
  for (std::string key = prefix + "0"; entries.contains(key) && is_part(key);
       key = prefix + std::to_string(arrays.size())) {
    arrays.push_back(std::move(entries.extract(key).mapped()));
  }
  for (const auto& [key, array] : entries) {
    if (key != name && !is_part(key)) continue;
    throw InputError(std::format(
        R"(input "{0}" is a sequence: expected the entries "{0}/0", "{0}/1" and so on with no )"
        R"(gap, got "{1}")",
        name, key));
  }
  return arrays;
}

Sample read_npz_sample(const fs::path& path, std::span<const Input> inputs) {
  require_zip(path);
  Sample sample;
  try {
    std::map<std::string, Array> entries = read_npz(path);
    for (const Input& input : inputs) {
      if (!input.sequence) continue;
      Arrays arrays = take_sequence(entries, input.name, inputs);
      if (!arrays.empty()) sample[input.name] = std::move(arrays);
    }
    for (auto& [name, array] : entries) sample[name].push_back(std::move(array));
  } catch (const InputError& error) {
    fail(path, error.what());
  }
  return conform(std::move(sample), inputs, path.string());
}

std::optional<std::size_t> input_number(const fs::path& file) {
  return number_between("input_", file.filename().string(), ".pb");
}

bool is_test_set(const fs::path& path) {
  return path.filename().string().starts_with("test_data_set_") && fs::is_directory(path);
}

Sample read_test_set(const fs::path& folder, std::span<const Input> inputs) {
  Sample sample;
  for (const fs::path& file : list_folder(folder)) {
    const std::optional<std::size_t> number = input_number(file);
    if (!number) continue;
    read_start(file);
    try {
      add_test_input(sample, read_file(file), *number, inputs);
    } catch (const InputError& error) {
      fail(file, error.what());
    }
  }
  return conform(std::move(sample), inputs, folder.string());
}

std::vector<Sample> read_folder(const fs::path& folder, std::span<const Input> inputs) {
  const std::vector<fs::path> paths = list_folder(folder);
  std::vector<Sample> samples;
  if (is_test_set(fs::canonical(folder)) ||
      std::ranges::any_of(paths, [](const fs::path& p) { return input_number(p).has_value(); })) {
    samples.push_back(read_test_set(folder, inputs));
    return samples;
  }
  for (const fs::path& path : paths) {
    if (is_test_set(path)) {
      samples.push_back(read_test_set(path, inputs));
    } else if (path.extension() == ".npz") {
      samples.push_back(read_npz_sample(path, inputs));
    }
  }
  if (!samples.empty()) return samples;
  fail(folder, std::format("the folder has no .npz files and no test_data_set_* folders; save each "
                           "sample in it with {}",
                           kHowToSave));
}

}  // namespace

std::vector<Sample> read_samples(const fs::path& path, std::span<const Input> inputs) {
  try {
    if (fs::is_directory(path)) return read_folder(path, inputs);
    std::vector<Sample> samples;
    samples.push_back(read_npz_sample(path, inputs));
    return samples;
  } catch (const fs::filesystem_error& error) {
    fail(error.path1().empty() ? path : error.path1(), "cannot read it: " + error.code().message());
  }
}

}  // namespace mezzo::onnx
