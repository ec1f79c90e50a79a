#include "onnx/io/model.h"

#include <google/protobuf/arena.h>

#include "core/formats.h"
#include "onnx/io/proto.h"

namespace mezzo::onnx {
namespace {

bool is_mark(const proto::StringStringEntryProto& entry) { return entry.key() == "mezzo.dtype"; }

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

bool was_converted(const Model& model) {
  return std::ranges::any_of(model.proto().metadata_props(), is_mark);
}

void set_converted(Model& model, std::optional<Dtype> dtype) {
  auto& entries = *model.proto().mutable_metadata_props();
  if (!dtype) {
    google::protobuf::erase_if(entries, is_mark);
  } else if (!was_converted(model)) {
    proto::StringStringEntryProto& mark = *entries.Add();
    mark.set_key("mezzo.dtype");
    mark.set_value(mezzo::name_of(*dtype));
  }
}

}  // namespace mezzo::onnx
