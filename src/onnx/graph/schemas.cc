#include "onnx/graph/schemas.h"

#include <onnx/checker.h>
#include <onnx/defs/schema.h>

#include <algorithm>
#include <array>
#include <map>

#include "core/text.h"

namespace mezzo::onnx {
namespace {

using proto::OpSchema;

constexpr int kMostOperands = 24;

enum Extra : std::uint8_t { kPlain = 0, kBf16 = 1, kSameShape = 2, kStandardDomain = 4 };

// One letter for each operand: T for the op's floating type, f for float32, i for int32, b for
// bool, and - for any type.
struct Signature {
  std::string_view op;
  std::string_view inputs;
  std::string_view outputs;
  int extras;
};

// NOLINTBEGIN(modernize-use-designated-initializers)
constexpr auto kFusedOps = std::to_array<Signature>({
    {"Attention", "TTTiTTi", "TT", kBf16},
    {"BiasAdd", "TTT", "T", kSameShape},
    {"BiasDropout", "TTTfb", "Tb", kBf16 | kSameShape},
    {"BiasGelu", "TT", "T", kBf16 | kSameShape},
    {"BiasSoftmax", "TT", "T", kSameShape},
    {"BiasSplitGelu", "TT", "T", kPlain},
    {"DecoderMaskedMultiHeadAttention", "TTTiTTTiiiT", "TTTT", kPlain},
    {"DequantizeLinear", "-T-", "T", kSameShape},
    {"DynamicQuantizeMatMul", "f-f-f", "f", kPlain},
    {"EmbedLayerNormalization", "iiTTTTTii", "TiT", kPlain},
    {"FastGelu", "TT", "T", kBf16 | kSameShape},
    {"FusedConv", "TTTT", "T", kPlain},
    {"FusedGemm", "TTT", "T", kPlain},
    {"FusedMatMul", "TT", "T", kBf16},
    {"GatherBlockQuantized", "--T-", "T", kBf16},
    {"Gelu", "T", "T", kBf16 | kSameShape},
    {"GemmFastGelu", "TTT", "T", kBf16},
    {"GroupNorm", "Tff", "T", kSameShape},
    {"GroupQueryAttention", "TTTTTiiTT-TT", "TTTT", kBf16},
    {"LayerNormalization", "TTT", "Tff", kBf16 | kSameShape | kStandardDomain},  // Before opset 17.
    {"MatMulBnb4", "T-T", "T", kBf16},
    {"MatMulIntegerToFloat", "--TT--T", "T", kPlain},
    {"MatMulNBits", "T-T-iT", "T", kBf16},
    {"MoE", "TTTTTTTT", "T", kBf16 | kSameShape},
    {"MultiHeadAttention", "TTTTiTTTii", "TTTT", kBf16},
    {"NhwcConv", "TTT", "T", kPlain},
    {"PackedAttention", "TTTiiT", "T", kPlain},
    {"PackedMultiHeadAttention", "TTTTiiT", "T", kPlain},
    {"QAttention", "--TTTi--T", "TT", kPlain},
    {"QuantizeLinear", "TT-", "-", kPlain},
    {"QuickGelu", "T", "T", kBf16 | kSameShape},
    {"RotaryEmbedding", "T-TT", "T", kBf16 | kSameShape},
    {"SimplifiedLayerNormalization", "TT", "Tf", kBf16 | kSameShape | kStandardDomain},
    {"SkipGroupNorm", "TffTT", "TT", kSameShape},
    {"SkipLayerNormalization", "TTTTT", "TffT", kBf16 | kSameShape},
    {"SkipSimplifiedLayerNormalization", "TTTT", "TffT", kBf16 | kSameShape},
    {"TransposeMatMul", "TT", "T", kBf16},
});
// NOLINTEND(modernize-use-designated-initializers)

void infer(const Signature& signature, proto::InferenceContext& context) {
  const auto input = [&](std::size_t index) {
    return index < context.getNumInputs() ? context.getInputType(index) : nullptr;
  };
  const proto::TypeProto* data = input(signature.inputs.find('T'));
  const std::map<char, std::int32_t> types = {
      {'T', data == nullptr ? 0 : data->tensor_type().elem_type()},
      {'f', proto::TensorProto::FLOAT},
      {'i', proto::TensorProto::INT32},
      {'b', proto::TensorProto::BOOL},
      {'-', 0}};
  for (std::size_t i = 0; i < std::min(context.getNumOutputs(), signature.outputs.size()); ++i) {
    const std::int32_t type = types.at(signature.outputs[i]);
    if (type == 0) continue;
    auto& tensor = *context.getOutputType(i)->mutable_tensor_type();
    tensor.set_elem_type(type);
    if (i == 0 && (signature.extras & kSameShape) != 0 && input(0) != nullptr &&
        input(0)->tensor_type().has_shape()) {
      *tensor.mutable_shape() = input(0)->tensor_type().shape();
    }
  }
}

// Later versions of these ops have more operands, so each list goes on with optional ones.
OpSchema schema_of(const Signature& signature) {
  OpSchema schema(std::string(signature.op), __FILE__, __LINE__);
  std::vector<std::string> floats = {"tensor(float)", "tensor(float16)", "tensor(double)"};
  if ((signature.extras & kBf16) != 0) floats.emplace_back("tensor(bfloat16)");
  schema.TypeConstraint("T", floats, "").TypeConstraint("A", OpSchema::all_tensor_types_ir13(), "");
  const auto parameter = [](std::string_view letters, std::size_t index) {
    const char letter = index < letters.size() ? letters[index] : '-';
    const char* other = letter == 'f' ? "tensor(float)" : "A";
    return OpSchema::FormalParameter("operand", "", letter == 'T' ? "T" : other, OpSchema::Optional,
                                     letter == 'T');
  };
  for (int i = 0; i < kMostOperands; ++i) {
    schema.Input(i, parameter(signature.inputs, i)).Output(i, parameter(signature.outputs, i));
  }
  schema.SinceVersion(1).AllowUncheckedAttributes().TypeAndShapeInferenceFunction(
      [signature](proto::InferenceContext& context) { infer(signature, context); });
  schema.Finalize();
  return schema;
}

const OpSchema* fused_schema(const std::string& op, const std::string& domain) {
  static const auto schemas = [] {
    std::map<std::pair<std::string, std::string>, OpSchema> all;
    for (const Signature& signature : kFusedOps) {
      const bool standard = (signature.extras & kStandardDomain) != 0;
      all.emplace(std::pair(standard ? "" : "com.microsoft", signature.op), schema_of(signature));
    }
    return all;
  }();
  const auto found = schemas.find({domain, op});
  return found == schemas.end() ? nullptr : &found->second;
}

// Runtimes put ops of their own in the standard domain, and still run deprecated ones. The checker
// is told that those take anything.
class Registry : public proto::ISchemaRegistry {
 public:
  explicit Registry(bool for_checker) : for_checker_(for_checker) {}

  [[nodiscard]] const OpSchema* GetSchema(const std::string& op, int opset,
                                          const std::string& domain) const override {
    const OpSchema* schema = find_schema(op, domain, opset);
    const bool unchecked = schema == nullptr ? find_schema(op, domain, newest_opset()) == nullptr
                                             : schema->deprecated();
    if (!for_checker_ || !unchecked) return schema;
    static const OpSchema anything = schema_of({});
    return &anything;
  }

 private:
  bool for_checker_;
};

const OpSchema::FormalParameter* parameter_of(const OpSchema& schema, Side side,
                                              std::size_t index) {
  const auto& parameters = side == Side::input ? schema.inputs() : schema.outputs();
  return parameters.empty() ? nullptr : &parameters[std::min(index, parameters.size() - 1)];
}

}  // namespace

const proto::ISchemaRegistry& schema_registry() {
  static const Registry registry(false);
  return registry;
}

const OpSchema* find_schema(const std::string& op, const std::string& domain, int opset) {
  const OpSchema* schema = proto::OpSchemaRegistry::Schema(op, opset, domain);
  return schema != nullptr ? schema : fused_schema(op, domain);
}

int newest_opset() {
  return proto::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
}

std::string_view type_variable(const OpSchema& schema, Side side, std::size_t index) {
  const auto* parameter = parameter_of(schema, side, index);
  if (parameter == nullptr || !parameter->GetIsHomogeneous()) return {};
  return parameter->GetTypeStr();
}

bool accepts(const OpSchema& schema, Side side, std::size_t index, std::string_view type) {
  const auto* parameter = parameter_of(schema, side, index);
  return parameter != nullptr &&
         std::ranges::any_of(parameter->GetTypes(), [&](auto allowed) { return *allowed == type; });
}

bool accepts_anywhere(const OpSchema& schema, std::string_view type) {
  return std::ranges::any_of(schema.typeConstraintParams(), [&](const auto& constraint) {
    return std::ranges::count(constraint.allowed_type_strs, type) > 0;
  });
}

std::optional<std::string> check_structure(const Model& model) {
  static const Registry registry(true);
  std::unordered_map<std::string, int> opsets;
  for (const auto& opset : model.proto().opset_import()) {
    opsets[opset.domain()] = static_cast<int>(opset.version());
  }
  proto::checker::CheckerContext context;
  context.set_ir_version(static_cast<int>(model.proto().ir_version()));
  context.set_opset_imports(std::move(opsets));
  context.set_schema_registry(&registry);
  context.set_is_main_graph(false);  // Runtimes accept inputs and outputs of unknown rank.
  try {
    proto::checker::check_graph(model.proto().graph(), context, {});
  } catch (const std::runtime_error& error) {
    return one_line(error.what());
  }
  return std::nullopt;
}

}  // namespace mezzo::onnx
