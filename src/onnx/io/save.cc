#include <algorithm>
#include <format>
#include <limits>

#include "onnx/io/model.h"
#include "onnx/io/proto.h"
#include "onnx/io/wire.h"

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;
using proto::TensorProto;

// Protobuf's limit, less room for what a runtime adds.
constexpr std::size_t kLargestFile = std::numeric_limits<std::int32_t>::max() - (1 << 20);

// Returns false to leave the blob inside the model, or else says where it is.
using Place = std::function<bool(const Blob&, TensorProto&)>;

bool is_external(std::string_view tensor) {
  while (!tensor.empty()) {
    const Field field = take_field(tensor);
    if (field.number == TensorProto::kDataLocationFieldNumber) return field.integer != 0;
  }
  return false;
}

Rope with_weights(const Model& model, std::string_view slim, const Place& place = {}) {
  return edit_tensors(slim, [&](std::string_view bytes, bool) -> std::optional<Rope> {
    TensorProto tensor;
    if (!is_external(bytes) || !tensor.ParseFromString(bytes)) return std::nullopt;
    const Blob& blob = model.blobs.at(blob_index(tensor).value_or(-1));
    tensor.clear_external_data();
    const bool inside = !place || !place(blob, tensor);
    if (inside) tensor.clear_data_location();
    Rope result;
    result.append(tensor.SerializeAsString());
    if (inside) {
      Rope data;
      data.append(blob);
      result.append_field(TensorProto::kRawDataFieldNumber, data);
    }
    return result;
  });
}

bool is_input(const Model& model, const fs::path& path) {
  std::error_code missing;
  return std::ranges::any_of(model.files,
                             [&](const auto& file) { return fs::equivalent(file, path, missing); });
}

// Two files cannot be replaced at once, so the input's weights are never replaced. Nor are those
// that it had before an earlier conversion in place, which a copy of it may still need.
fs::path weights_path(const Model& model, const fs::path& path) {
  fs::path candidate = path.string() + ".data";
  for (int i = 2; is_input(model, candidate) || (is_input(model, path) && fs::exists(candidate));
       ++i) {
    candidate = std::format("{}.{}.data", path.string(), i);
  }
  return candidate;
}

// Gathers small pieces, since each write is a system call.
class Writer {
 public:
  explicit Writer(Draft& draft) : draft_(draft) {}

  void operator()(std::string_view bytes) {
    constexpr std::size_t kEnough = 1 << 16;
    if (bytes.size() >= kEnough || gathered_.size() >= kEnough) flush();
    if (bytes.size() >= kEnough) {
      draft_.write(bytes);
    } else {
      gathered_ += bytes;
    }
  }

  void flush() {
    draft_.write(gathered_);
    gathered_.clear();
  }

 private:
  Draft& draft_;
  std::string gathered_;
};

void write(const Rope& rope, Draft& draft, bool sync) {
  Writer writer(draft);
  rope.read(std::ref(writer));
  writer.flush();
  if (sync) draft.sync();
}

// Runtimes map a large tensor only if it starts on a page, which on Windows has 64 KiB.
void append_external(const Blob& blob, const std::string& file, Rope& weights,
                     TensorProto& tensor) {
  const std::size_t alignment = size_of(blob) >= (1 << 20) ? 65536 : 64;
  weights.append(std::string((alignment - (weights.size() % alignment)) % alignment, '\0'));
  for (const auto& [key, value] :
       {std::pair("location", file), std::pair("offset", std::to_string(weights.size())),
        std::pair("length", std::to_string(size_of(blob)))}) {
    proto::StringStringEntryProto& entry = *tensor.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }
  weights.append(blob);
}

}  // namespace

std::size_t serialized_size(const Model& model) {
  return with_weights(model, model.proto().SerializeAsString()).size();
}

bool fits_one_file(const Model& model) { return serialized_size(model) <= kLargestFile; }

std::string serialize(const Model& model) {
  return with_weights(model, model.proto().SerializeAsString()).flat();
}

ModelDraft::ModelDraft(const Model& model, const fs::path& path, const fs::path& weights)
    : graph_(path) {
  const std::string slim = model.proto().SerializeAsString();
  Rope graph = with_weights(model, slim);
  const bool too_large = graph.size() > kLargestFile;
  const bool replaces_input = is_input(model, path);
  if (too_large || std::ranges::any_of(model.blobs, &Blob::external)) {
    const fs::path file =
        weights.empty() || is_input(model, weights) ? weights_path(model, path) : weights;
    Rope data;
    graph = with_weights(model, slim, [&](const Blob& blob, TensorProto& tensor) {
      if (too_large || blob.external) append_external(blob, file.filename(), data, tensor);
      return too_large || blob.external;
    });
    weights_ = std::make_unique<Draft>(file);
    write(data, *weights_, replaces_input);
    size_ = data.size();
  }
  write(graph, graph_, replaces_input);
  size_ += graph.size();
}

void ModelDraft::commit() {
  if (weights_) weights_->commit();
  graph_.commit();
}

}  // namespace mezzo::onnx
