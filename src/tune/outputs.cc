#include "tune/outputs.h"

#include <format>

#include "core/policy_changes.h"
#include "report/document.h"

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;

void require_apart(const fs::path& output, std::span<const fs::path> files, std::string_view what) {
  for (const fs::path& file : files) {
    if (file.empty() ||
        fs::weakly_canonical(fs::absolute(output)) != fs::weakly_canonical(fs::absolute(file)))
      continue;
    throw InputError(std::format("{} would replace {}; give it another name", what, file.string()));
  }
}

}  // namespace

void require_writable_report(const fs::path& report, std::span<const fs::path> other_files) {
  if (report.empty()) return;
  require_report_extension(report);
  require_apart(report, other_files, "the report");
  const Draft trial(report);
}

void require_writable_model(const fs::path& output, const Model& model) {
  require_apart(output, std::span(model.files).subspan(model.files.empty() ? 0 : 1), "the output");
  if (!fs::exists(output) || fs::is_regular_file(output) || fs::is_directory(output))
    const Draft trial(output);
}

void require_writable(const Model& model, const fs::path& output, const ConvertOptions& options) {
  std::vector<fs::path> files = model.files;
  files.insert(files.end(), {output, options.data});
  require_writable_report(options.report, files);
  if (!options.save_policy.empty()) {
    files.push_back(options.report);
    require_apart(options.save_policy, files, "the policy");
    const Draft trial(options.save_policy);
  }
  if (output.empty()) return;
  require_apart(output, {&options.data, 1}, "the output");
  require_writable_model(output, model);
}

void Drafts::add_conversion(const Model& model, const fs::path& output,
                            const ConvertOptions& options, Report& report,
                            const fs::path& weights) {
  const std::size_t size =
      output.empty() ? serialized_size(model) : models_.emplace_back(model, output, weights).size();
  if (report.conversion) report.conversion->bytes_after = static_cast<std::int64_t>(size);
  if (!options.report.empty())
    others_.emplace_back(options.report).write(report_document(report, options.report));
  if (!options.save_policy.empty() && report.policy)
    others_.emplace_back(options.save_policy).write(report.policy->changes()->toml);
}

void Drafts::commit() {
  for (ModelDraft& draft : models_) draft.commit();
  for (Draft& draft : others_) draft.commit();
}

}  // namespace mezzo::onnx
