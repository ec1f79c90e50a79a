#include "core/weight_type.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/decision.h"
#include "core/text.h"

namespace mezzo {
namespace {

// Globs on the names of torch.nn's classes, which are the same in Python and C++.
constexpr auto kOpOfModule = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"Linear", "aten::linear"},
    {"Bilinear", "aten::bilinear"},
    {"Conv1d", "aten::conv1d"},
    {"Conv2d", "aten::conv2d"},
    {"Conv3d", "aten::conv3d"},
    {"ConvTranspose1d", "aten::conv_transpose1d"},
    {"ConvTranspose2d", "aten::conv_transpose2d"},
    {"ConvTranspose3d", "aten::conv_transpose3d"},
    {"MultiheadAttention", "aten::linear"},
    {"Embedding", "aten::embedding"},
    {"EmbeddingBag", "aten::embedding_bag"},
    {"LayerNorm", "aten::layer_norm"},
    {"RMSNorm", "aten::rms_norm"},
    {"GroupNorm", "aten::group_norm"},
    {"BatchNorm?d", "aten::batch_norm"},
    {"_BatchNorm", "aten::batch_norm"},
    {"InstanceNorm?d", "aten::instance_norm"},
    {"LSTM", "aten::lstm"},
    {"GRU", "aten::gru"},
    {"RNN", "aten::rnn_tanh"},
    {"LSTMCell", "aten::lstm_cell"},
    {"GRUCell", "aten::gru_cell"},
    {"RNNCell", "aten::rnn_tanh_cell"},
    {"PReLU", "aten::prelu"},
});

std::string_view known_reader(std::span<const std::string> classes) {
  for (const std::string& name : classes) {
    for (const auto& [glob, op] : kOpOfModule) {
      if (glob_matches(glob, name)) return op;
    }
  }
  return {};
}

std::string_view reader_of(std::span<const std::string> classes, std::int64_t dimensions) {
  if (const std::string_view op = known_reader(classes); !op.empty()) return op;
  // In any other module a matrix is most likely multiplied, and a vector is a gain or a bias.
  return dimensions >= 2 ? "aten::matmul" : "aten::mul";
}

}  // namespace

bool is_constant(std::span<const std::string> classes, std::string_view path,
                 std::span<const std::int64_t> shape) {
  const auto is_norm = [](const std::string& name) { return glob_matches("*Norm*", name); };
  const bool is_vector = shape.size() <= 2 && std::ranges::count(shape, 1) + 1 >= std::ssize(shape);
  return is_vector && !path.ends_with("bias") && known_reader(classes).empty() &&
         std::ranges::none_of(classes, is_norm);
}

Dtype weight_type(const Policy& policy, Dtype dtype, std::span<const std::string> classes,
                  std::string_view path, std::int64_t dimensions) {
  const OpClass op_class =
      OpPolicy(policy, reader_of(classes, dimensions), dtype).decide(path).op_class;
  return op_class == OpClass::fp32 || op_class == OpClass::mixed ? Dtype::fp32 : dtype;
}

}  // namespace mezzo
