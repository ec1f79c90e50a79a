#pragma once

// Loading and saving. This header, like most in this folder, is free of protobuf's, which are slow
// to compile; proto.h has those.

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/files.h"
#include "onnx/io/blob.h"

namespace onnx {
class GraphProto;
class ModelProto;
class NodeProto;
class OpSchema;
class TensorProto;
class ValueInfoProto;
}  // namespace onnx

namespace mezzo::onnx {

namespace proto = ::onnx;

// A ModelProto whose large tensors are blobs. See Note [Weights are not read].
class Model {
 public:
  Model();
  Model(const Model& other);
  Model(Model&& other) noexcept;
  Model& operator=(Model&& other) noexcept;
  ~Model();

  [[nodiscard]] proto::ModelProto& proto();
  [[nodiscard]] const proto::ModelProto& proto() const;

  std::string name;  // For messages: the file's, or else the graph's.
  std::vector<Blob> blobs;
  std::vector<std::filesystem::path> files;  // Its own, then those of its external data.
  std::size_t size = 0;                      // Of all those, as loaded.
  bool strictly_valid = true;                // It passed ONNX's strict inference as it came.
  std::vector<std::string> warnings;

 private:
  struct Storage;
  Model& operator=(const Model& other) = default;
  std::shared_ptr<Storage> storage_;
};

// That of the standard domain; 0 if the model does not import it.
int opset_of(const Model& model);

// A converted model says so in its metadata. What it still has in fp32 may be there for a reason
// that only data shows, so a second conversion leaves that alone.
bool was_converted(const Model& model);
void set_converted(Model& model, Dtype dtype, std::optional<std::string_view> target);
void unset_converted(Model& model);

// The name of the target that it was converted for, if it says.
std::optional<std::string> target_of(const Model& model);

// Both throw InputError if it is no ONNX model, or its weights are not all there.
Model load_model(const std::filesystem::path& path);
Model parse_model(std::string_view bytes);  // They must outlive the model and its copies.

// With all weights inside, which protobuf reads back only if `fits_one_file`.
std::size_t serialized_size(const Model& model);
bool fits_one_file(const Model& model);
std::string serialize(const Model& model);

// A model on its way to the disk. Weights that came from external files, or all large ones if the
// model would pass 2 GB, go to one file beside it, whose name no file of the input has.
class ModelDraft {
 public:
  // `weights` is a wish for that file's name.
  ModelDraft(const Model& model, const std::filesystem::path& path,
             const std::filesystem::path& weights = {});

  [[nodiscard]] std::size_t size() const { return size_; }
  void commit();

 private:
  Draft graph_;
  std::unique_ptr<Draft> weights_;
  std::size_t size_ = 0;
};

}  // namespace mezzo::onnx
