#include "tune/folders.h"

#include <algorithm>
#include <format>
#include <ranges>
#include <set>

#include "core/text.h"
#include "onnx/graph/prepare.h"
#include "tune/data/inputs.h"
#include "tune/jobs.h"
#include "tune/outputs.h"

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;

bool is_same(const fs::path& a, const fs::path& b) {
  std::error_code missing;
  return fs::equivalent(a, b, missing);
}

bool is_model(const fs::path& file) { return lowercase(file.extension().string()) == ".onnx"; }

// Relative to `folder`, without the folders of git and of caches, and without an output inside it.
std::vector<fs::path> files_in(const fs::path& folder, const fs::path& output) {
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator entry(folder,
                                              fs::directory_options::follow_directory_symlink);
       entry != fs::recursive_directory_iterator(); ++entry) {
    const fs::path& path = entry->path();
    if (!entry->is_directory()) {
      files.push_back(path.lexically_relative(folder));
    } else if (path.filename().string().starts_with('.') || is_same(path, output)) {
      entry.disable_recursion_pending();
    }
  }
  std::ranges::sort(files);
  return files;
}

// Removes the folders that it made, unless something has been put in them.
class NewFolders {
 public:
  NewFolders() = default;
  NewFolders(const NewFolders&) = delete;
  NewFolders& operator=(const NewFolders&) = delete;
  ~NewFolders() {
    std::error_code in_use;
    for (const fs::path& folder : std::views::reverse(made_)) fs::remove(folder, in_use);
  }

  fs::path room_for(fs::path file) {
    fs::path folder;
    for (const fs::path& part : file.parent_path()) {
      folder /= part;
      if (fs::create_directory(folder)) made_.push_back(folder);
    }
    return file;
  }

 private:
  std::vector<fs::path> made_;
};

struct Job {
  fs::path file;  // Relative to the folder.
  Model model;
  ConvertOptions options;
  fs::path weights;  // Relative too. If empty, ModelDraft chooses.
};

// A name need not be in every model, but it has to be in one.
template <class Item>
void share_out(std::span<Job> jobs, std::vector<Item> ConvertOptions::* list, const auto& glob_of) {
  const std::vector<Item> all = jobs.front().options.*list;
  if (all.empty()) return;
  std::set<std::string> unmatched;
  for (const Item& item : all) unmatched.insert(glob_of(item));
  for (Job& job : jobs) {
    Model model(job.model);
    normalize(model);
    const Graph graph = index(model);
    std::vector<std::string> names = outputs_of(graph);
    if (!std::is_same_v<Item, Metric>) {
      for (const Input& input : inputs_of(graph)) names.push_back(input.name);
    }
    std::erase_if(job.options.*list, [&](const Item& item) {
      const auto matches = [&](const std::string& name) {
        return glob_matches(glob_of(item), name);
      };
      if (std::ranges::none_of(names, matches)) return true;
      unmatched.erase(glob_of(item));
      return false;
    });
  }
  if (unmatched.empty()) return;
  throw InputError(std::format(R"(no model in the folder has an input or output that matches "{}")",
                               *unmatched.begin()));
}

// By its path in the folder, or else by its name if no other model has that.
fs::path samples_for(const Job& job, std::span<const Job> jobs, const fs::path& data) {
  const fs::path by_path = data / fs::path(job.file).replace_extension();
  const auto name_of = [](const Job& each) { return each.file.stem(); };
  const bool by_name = !fs::exists(by_path) && std::ranges::count(jobs, name_of(job), name_of) == 1;
  return by_name ? data / name_of(job) : by_path;
}

void share_out_data(std::span<Job> jobs, const fs::path& data) {
  if (data.empty()) return;
  const auto has_samples = [&](const Job& job) { return fs::exists(samples_for(job, jobs, data)); };
  if (std::ranges::none_of(jobs, has_samples)) {
    if (jobs.size() == 1) return;
    throw InputError(std::format("{} has no samples for any model; put them in a folder such as {}",
                                 data.string(), samples_for(jobs.front(), jobs, data).string()));
  }
  for (Job& job : jobs) {
    ConvertOptions& options = job.options;
    options.data = samples_for(job, jobs, data);
    if (fs::exists(options.data)) continue;
    job.model.warnings.push_back(std::format("{} is not verified, because there is no {}",
                                             job.model.name, options.data.string()));
    options.data.clear();
    options.metrics.clear();
    options.provider.clear();
    options.tolerance = options.time_limit = std::nullopt;
  }
}

fs::path report_for(const fs::path& report, fs::path file) {
  std::string name = file.replace_extension().string();
  std::ranges::replace(name, '/', '.');
  return fs::path(report).replace_extension(name + report.extension().string());
}

std::vector<Job> jobs_for(const fs::path& input, std::span<const fs::path> files,
                          const ConvertOptions& options) {
  std::vector<Job> jobs;
  for (const fs::path& file : files | std::views::filter(is_model)) {
    jobs.push_back({.file = file, .model = load_model(input / file), .options = options});
    jobs.back().model.name = file.string();
    if (!options.report.empty()) jobs.back().options.report = report_for(options.report, file);
  }
  if (jobs.empty()) {
    throw InputError(
        std::format("{} has no .onnx file; export the model to ONNX first", input.string()));
  }
  share_out(jobs, &ConvertOptions::low_io, std::identity());
  share_out(jobs, &ConvertOptions::metrics, [](const Metric& metric) {
    return metric.outputs.empty() ? std::string("*") : metric.outputs;
  });
  share_out_data(jobs, options.data);
  return jobs;
}

// Takes the model's own files out of `files`. Loaders look for "model.onnx_data" by that name, so
// if that is its one file of weights, the result's gets the same name.
void claim_files(Job& job, const fs::path& input, std::vector<fs::path>& files) {
  std::erase_if(files, [&](const fs::path& file) {
    const auto is_it = [&](const fs::path& own) { return is_same(own, input / file); };
    if (std::ranges::none_of(job.model.files, is_it)) return false;
    if (job.model.files.size() == 2 && file != job.file &&
        file.native().starts_with(job.file.native()))
      job.weights = file;
    return true;
  });
}

}  // namespace

std::vector<Report> convert_folder(const fs::path& input, const fs::path& output,
                                   const ConvertOptions& options) {
  if (is_model(output) || (fs::exists(output) && !fs::is_directory(output))) {
    throw InputError(std::format("{} is a folder, so the output must be one too, but got {}",
                                 input.string(), output.string()));
  }
  if (!options.save_policy.empty())
    throw InputError("a saved policy is for one model; convert that model's file by itself");
  std::vector<fs::path> files = files_in(input, output);
  std::vector<Job> jobs = jobs_for(input, files, options);
  if (is_same(input, output)) files.clear();
  NewFolders folders;
  for (Job& job : jobs) {
    require_writable(job.model, folders.room_for(output / job.file), job.options);
    claim_files(job, input, files);
  }
  for (const fs::path& file : files) {
    const MappedFile readable(input / file);
    const Draft writable(folders.room_for(output / file));
  }
  Drafts drafts;
  std::vector<Report> reports;
  for (Job& job : jobs) {
    drafts.add_conversion(job.model, output / job.file, job.options,
                          reports.emplace_back(convert(job.model, job.options)),
                          job.weights.empty() ? fs::path() : output / job.weights);
  }
  for (const fs::path& file : files)
    write_file_atomically(output / file, MappedFile(input / file).bytes());
  drafts.commit();
  return reports;
}

}  // namespace mezzo::onnx
