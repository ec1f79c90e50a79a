#include <charconv>
#include <format>
#include <map>
#include <thread>

#include "mezzo/error.h"
#include "onnx/graph/schemas.h"
#include "onnx/io/elements.h"
#include "onnx/io/model.h"
#include "onnx/io/proto.h"
#include "onnx/io/source.h"
#include "onnx/io/weights.h"
#include "onnx/io/wire.h"

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;
using proto::TensorProto;

bool is_lfs_pointer(std::string_view bytes) {
  return bytes.size() < 1024 && bytes.starts_with("version https://git-lfs");
}

bool lies_in(const fs::path& file, const fs::path& folder) {
  const fs::path relative = file.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

// Shape inference reads small tensors, and longer lists of integers.
bool is_large(const TensorProto& tensor, std::size_t bytes) {
  return bytes >= (tensor.data_type() == TensorProto::INT64 ? 65536U : 1024U);
}

std::optional<std::string_view> entry_of(const TensorProto& tensor, std::string_view key) {
  for (const auto& entry : tensor.external_data()) {
    if (entry.key() == key) return entry.value();
  }
  return std::nullopt;
}

enum class ExternalData : std::uint8_t { open, leave };

// Puts blobs in place of large tensors, and small external ones into the model.
class Detacher {
 public:
  Detacher(Model& model, const ModelSource& source, std::shared_ptr<const MappedFile> file,
           ExternalData external_data)
      : model_(model), source_(source), file_(std::move(file)), external_data_(external_data) {}

  std::optional<Rope> edit(std::string_view bytes, bool in_sparse) {
    std::string rest;
    std::vector<std::string_view> data;
    bool external = false;
    for (std::string_view left = bytes; !left.empty();) {
      const Field field = take_field(left);
      external |= field.number == TensorProto::kDataLocationFieldNumber && field.integer != 0;
      // Packed floats are laid out as raw data is.
      if (field.payload && (field.number == TensorProto::kRawDataFieldNumber ||
                            field.number == TensorProto::kFloatDataFieldNumber)) {
        data.push_back(*field.payload);
      } else {
        rest += field.whole;
      }
    }
    if (!external && (in_sparse || data.size() != 1 || data.front().size() < 1024)) return {};
    if (external && external_data_ == ExternalData::leave) return {};
    TensorProto tensor;
    if (!tensor.ParseFromString(rest)) throw WireError(WireError::Kind::malformed);
    Blob blob = external ? external_blob(tensor) : Blob{.bytes = data.front(), .file = file_};
    require_size(tensor, blob.bytes.size());
    if (is_large(tensor, blob.bytes.size()) && !in_sparse) {
      point_to_blob(tensor, model_.blobs.size());
      model_.blobs.push_back(std::move(blob));
    } else {
      tensor.clear_data_location();
      tensor.clear_external_data();
      tensor.set_raw_data(blob.bytes);
    }
    Rope result;
    result.append(tensor.SerializeAsString());
    return result;
  }

 private:
  [[noreturn]] void refuse(const TensorProto& tensor, const std::string& problem) const {
    throw InputError(std::format(R"({}: the weight "{}" {})", model_.name, tensor.name(), problem));
  }

  static std::size_t expected_size(const TensorProto& tensor) {
    return byte_size(tensor.data_type(), count_of(tensor));
  }

  void require_size(const TensorProto& tensor, std::size_t size) const {
    if (element_bits(tensor.data_type()) == 0 || size == expected_size(tensor)) return;
    refuse(tensor, std::format("has {} bytes, but its shape and type need {}; export it again",
                               size, expected_size(tensor)));
  }

  [[nodiscard]] std::size_t number(const TensorProto& tensor, std::string_view key,
                                   std::size_t otherwise) const {
    const auto text = entry_of(tensor, key);
    if (!text) return otherwise;
    std::size_t value = 0;
    const char* end = std::to_address(text->end());
    if (const auto read = std::from_chars(std::to_address(text->begin()), end, value);
        read.ec != std::errc() || read.ptr != end) {
      refuse(tensor, std::format(R"(has the external {} "{}", which is no size)", key, *text));
    }
    return value;
  }

  Blob external_blob(const TensorProto& tensor) {
    const std::string location(entry_of(tensor, "location").value_or(""));
    auto& file = external_[location];
    if (!file) file = open(tensor, location);
    const std::size_t offset = number(tensor, "offset", 0);
    const std::size_t length = number(tensor, "length", expected_size(tensor));
    if (offset > file->bytes().size() || length > file->bytes().size() - offset) {
      refuse(tensor, std::format(R"(lies past the end of "{}", which is truncated; fetch it again)",
                                 location));
    }
    return {.bytes = file->bytes().substr(offset, length), .file = file, .external = true};
  }

  std::shared_ptr<const MappedFile> open(const TensorProto& tensor, const std::string& location) {
    const std::string where = std::format(R"(is in the file "{}", )", location);
    const bool beside = source_.weights_folder.empty();
    if (beside && source_.bytes) {
      refuse(tensor, where + "which a model in memory cannot find; pass the model's path instead");
    }
    const fs::path folder =
        fs::canonical(beside ? fs::absolute(source_.path).parent_path() : source_.weights_folder);
    const std::string place = beside ? "the model's folder" : folder.string();
    const fs::path path = fs::weakly_canonical(folder / location);
    // A download cache links the model and its data to files that lie together elsewhere.
    const bool leads_inside =
        lies_in(path, folder) ||
        (!source_.bytes && lies_in(path, fs::canonical(source_.path).parent_path()));
    if (fs::path(location).is_absolute() ||
        !lies_in((folder / location).lexically_normal(), folder) || !leads_inside) {
      refuse(tensor, where + "outside " + place + "; put it inside, under a relative path");
    }
    if (!fs::is_regular_file(path)) {
      refuse(tensor,
             where + "which is missing; put it " + (beside ? "beside the model" : "in " + place));
    }
    auto file = std::make_shared<const MappedFile>(path);
    if (is_lfs_pointer(file->bytes())) {
      refuse(tensor, where + "which is a git-lfs pointer; fetch it with `git lfs pull`");
    }
    model_.files.push_back(path);
    model_.size += file->bytes().size();
    return file;
  }

  Model& model_;
  const ModelSource& source_;
  std::shared_ptr<const MappedFile> file_;
  ExternalData external_data_;
  std::map<std::string, std::shared_ptr<const MappedFile>> external_;
};

std::string cause_of(WireError::Kind kind, std::string_view bytes) {
  if (kind == WireError::Kind::too_deep) {
    return std::format("nests its graphs more than {} deep, which is mezzo's limit",
                       kDeepestNesting);
  }
  if (bytes.empty()) return "is empty; fetch or export it again";
  if (is_lfs_pointer(bytes)) return "is a git-lfs pointer; fetch the model with `git lfs pull`";
  if (bytes.starts_with("PK\3\4")) {
    return "is not an ONNX model but a zip archive, such as torch.save writes; export it to ONNX";
  }
  // A model starts with its IR version.
  if (kind == WireError::Kind::truncated && bytes.starts_with('\x08')) {
    return "is truncated; fetch or export it again";
  }
  return "is not an ONNX model, or is damaged; mezzo reads the binary files that onnx.save writes";
}

void parse(Model& model, std::string_view bytes, Detacher detacher) {
  // ONNX builds its schemas on first use, which takes as long as parsing a large graph.
  const std::jthread schemas([] { find_schema("Cast", "", newest_opset()); });
  model.size = bytes.size();
  try {
    const Rope slim = edit_tensors(bytes, std::bind_front(&Detacher::edit, &detacher));
    if (!model.proto().ParseFromString(slim.flat()) || model.proto().ir_version() <= 0) {
      throw WireError(WireError::Kind::malformed);
    }
    // A file that is cut between two fields still parses. These two come last.
    if (!model.proto().has_graph() || model.proto().opset_import().empty()) {
      throw WireError(WireError::Kind::truncated);
    }
  } catch (const WireError& error) {
    throw InputError(std::format("{} {}", model.name, cause_of(error.kind, bytes)));
  }
}

Model load(const ModelSource& source, ExternalData external_data) {
  Model model;
  if (source.bytes) {
    model.name = "the model";
    parse(model, *source.bytes, Detacher(model, source, nullptr, external_data));
    if (!model.proto().graph().name().empty()) model.name = model.proto().graph().name();
    return model;
  }
  if (fs::is_directory(source.path)) {
    throw fs::filesystem_error("name an .onnx file in place of the folder", source.path,
                               make_error_code(std::errc::is_a_directory));
  }
  const auto file = std::make_shared<const MappedFile>(source.path);
  model.name = source.path.filename().string();
  model.files = {source.path};
  parse(model, file->bytes(), Detacher(model, source, file, external_data));
  file->release(file->bytes());
  return model;
}

}  // namespace

Model load_model(const fs::path& path) { return load_source({.path = path}); }

Model parse_model(std::string_view bytes) { return load_source({.bytes = bytes}); }

Model load_source(const ModelSource& source) { return load(source, ExternalData::open); }

Model load_outline(const ModelSource& source) { return load(source, ExternalData::leave); }

}  // namespace mezzo::onnx
