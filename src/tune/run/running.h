#pragma once

// Sessions of any kind in ONNX Runtime. All throws InputError with the runtime's message.

#include <filesystem>
#include <format>
#include <span>
#include <string>
#include <vector>

#include "core/text.h"
#include "mezzo/error.h"
#include "onnx/io/model.h"
#include "tune/data/samples.h"
#include "tune/run/runtime.h"

namespace mezzo::onnx {

class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] std::filesystem::path path() const { return path_; }

 private:
  std::string path_;
};

// Returns what `work` does, and says in its error what the runtime could not do to which model.
auto in_runtime(std::string_view action, std::string_view model, const auto& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError(
        std::format("ONNX Runtime cannot {} {}: {}", action, model, one_line(error.what())));
  }
}

Owned<OrtSessionOptions> quiet_options(const Runtime& runtime);

Owned<OrtSession> open_session(const Runtime& runtime, const std::filesystem::path& model,
                               const OrtSessionOptions& options);
Owned<OrtSession> open_session(const Runtime& runtime, const Model& model,
                               const OrtSessionOptions& options);

// A sample as the runtime's values. It refers to the names in `inputs`.
struct Feed {
  Feed() = default;
  Feed(const Runtime& runtime, const Sample& sample, std::span<const Input> inputs);

  std::vector<const char*> names;
  std::vector<Owned<OrtValue>> values;
};

std::vector<std::string> output_names(const Runtime& runtime, const OrtSession& session);

std::vector<Owned<OrtValue>> run_session(const Runtime& runtime, OrtSession& session,
                                         const Feed& feed, std::span<const std::string> outputs);

}  // namespace mezzo::onnx
