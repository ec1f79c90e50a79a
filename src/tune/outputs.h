#pragma once

// The files that a job writes. Each is tried before the work, which can be long.

#include <filesystem>
#include <list>
#include <span>

#include "core/files.h"
#include "mezzo/onnx.h"
#include "onnx/io/model.h"

namespace mezzo::onnx {

// Throw InputError if the file would replace another that the job needs, and
// std::filesystem::filesystem_error if it cannot be written. An empty path is none.
void require_writable_report(const std::filesystem::path& report,
                             std::span<const std::filesystem::path> other_files);
void require_writable_model(const std::filesystem::path& output, const Model& model);
void require_writable(const Model& model, const std::filesystem::path& output,
                      const ConvertOptions& options);

// Files that appear together, or not at all.
class Drafts {
 public:
  // The model if `output` is not empty, and the report and the policy if the options name them.
  // Tells the report the model's size. `weights` is as for ModelDraft.
  void add_conversion(const Model& model, const std::filesystem::path& output,
                      const ConvertOptions& options, Report& report,
                      const std::filesystem::path& weights = {});

  void commit();

 private:
  std::list<ModelDraft> models_;
  std::list<Draft> others_;
};

}  // namespace mezzo::onnx
