#include "onnx/io/model.h"

#include <google/protobuf/arena.h>

#include "core/formats.h"
#include "onnx/io/proto.h"

namespace mezzo::onnx {
namespace {

constexpr std::string_view kDtypeKey = "mezzo.dtype";
constexpr std::string_view kTargetKey = "mezzo.target";

std::optional<std::string> mark_of(const Model& model, std::string_view key) {
  for (const proto::StringStringEntryProto& entry : model.proto().metadata_props()) {
    if (entry.key() == key) return entry.value();
  }
  return std::nullopt;
}

void erase_mark(Model& model, std::string_view key) {
  google::protobuf::erase_if(*model.proto().mutable_metadata_props(),
                             [&](const auto& entry) { return entry.key() == key; });
}

void set_mark(Model& model, std::string_view key, std::string_view value) {
  erase_mark(model, key);
  proto::StringStringEntryProto& mark = *model.proto().add_metadata_props();
  mark.set_key(key);
  mark.set_value(value);
}

}  // namespace

// An arena makes a large graph several times cheaper to build and to free.
struct Model::Storage {
  static google::protobuf::ArenaOptions options() {
    google::protobuf::ArenaOptions options;
    options.max_block_size = std::size_t{1} << 23;
    return options;
  }

  google::protobuf::Arena arena{options()};
  proto::ModelProto* proto = google::protobuf::Arena::Create<proto::ModelProto>(&arena);
};

Model::Model() : storage_(std::make_shared<Storage>()) {}

Model::Model(const Model& other) {
  *this = other;
  storage_ = std::make_shared<Storage>();
  proto() = other.proto();
}

Model::Model(Model&& other) noexcept = default;
Model& Model::operator=(Model&& other) noexcept = default;
Model::~Model() = default;

proto::ModelProto& Model::proto() { return *storage_->proto; }
const proto::ModelProto& Model::proto() const { return *storage_->proto; }

int opset_of(const Model& model) { return opset_of(model.proto()); }

bool was_converted(const Model& model) { return mark_of(model, kDtypeKey).has_value(); }

std::optional<std::string> target_of(const Model& model) { return mark_of(model, kTargetKey); }

void set_converted(Model& model, Dtype dtype, std::optional<std::string_view> target) {
  if (!was_converted(model)) set_mark(model, kDtypeKey, mezzo::name_of(dtype));
  if (target) set_mark(model, kTargetKey, *target);
}

void unset_converted(Model& model) {
  erase_mark(model, kDtypeKey);
  erase_mark(model, kTargetKey);
}

}  // namespace mezzo::onnx
