#include "onnx/graph/graph.h"

#include <onnx/defs/schema.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <format>
#include <ranges>

#include "onnx/io/proto.h"

namespace mezzo::onnx {
namespace {

constexpr std::string_view kStandard = "onnx::";

// A policy says 0.01 for the float that is nearest to it.
double as_written(float number) {
  std::array<char, 32> text{};
  double result = number;
  std::from_chars(text.data(), std::to_chars(text.begin(), text.end(), number).ptr, result);
  return result;
}

std::optional<ArgumentValue> value_of(const proto::AttributeProto& attribute) {
  switch (attribute.type()) {
    case proto::AttributeProto::INT:
      return static_cast<double>(attribute.i());
    case proto::AttributeProto::FLOAT:
      return as_written(attribute.f());
    case proto::AttributeProto::STRING:
      return attribute.s();
    case proto::AttributeProto::INTS:
      return std::vector<double>(attribute.ints().begin(), attribute.ints().end());
    case proto::AttributeProto::FLOATS: {
      const auto numbers = attribute.floats() | std::views::transform(as_written);
      return std::vector<double>(numbers.begin(), numbers.end());
    }
    default:
      return std::nullopt;
  }
}

// TorchScript's exporter names a node "/layer1/layer1.0/conv1/Conv" in "layer1.0.conv1".
std::string module_in_name(std::string_view name) {
  if (!name.starts_with('/')) return {};
  std::string path;
  std::string previous;
  for (const auto piece : name.substr(1, name.rfind('/') - 1) | std::views::split('/')) {
    const std::string part(piece.begin(), piece.end());
    const bool repeats = !previous.empty() && part.starts_with(previous + ".");
    path += repeats ? part.substr(previous.size()) : (path.empty() ? "" : ".") + part;
    previous = part;
  }
  return path;
}

// The newer exporter lists the enclosing modules, then the op: "['', 'a', 'a.b', 'linear']".
std::string module_in_metadata(const proto::NodeProto& node) {
  for (const auto& entry : node.metadata_props()) {
    if (entry.key() != "pkg.torch.onnx.name_scopes") continue;
    std::vector<std::string> parts;
    for (const auto part : entry.value() | std::views::split('\'')) {
      parts.emplace_back(part.begin(), part.end());
    }
    if (parts.size() >= 5) return parts[parts.size() - 4];
  }
  return {};
}

}  // namespace

std::string name_of(const Graph& graph, const Node& node) {
  const Operand* own = node.outputs.empty() ? nullptr : node.outputs.data();
  if (node.proto == nullptr)
    return graph.values[(own != nullptr ? *own : node.inputs[0]).value].name;
  if (node.role != Role::channel || own == nullptr || own->value == kNone) {
    return name_of(*node.proto);
  }
  return std::format("{} ({})", name_of(*node.proto), graph.values[own->value].name);
}

std::string_view short_op(const Node& node) {
  return std::string_view(node.op).substr(node.op.starts_with(kStandard) ? kStandard.size() : 0);
}

std::vector<std::string> scopes_of(const Graph& graph, const Node& node) {
  std::vector<std::string> scopes;
  const auto add = [&](const proto::NodeProto& named) {
    const std::string& name = named.name();
    scopes.insert(scopes.end(), {name, module_in_name(name), module_in_metadata(named)});
    scopes.insert(scopes.end(), named.output().begin(), named.output().end());
    for (std::size_t end = name.find('/'); end != std::string::npos;
         end = name.find('/', end + 1)) {
      scopes.push_back(name.substr(0, end));
    }
  };
  if (node.proto != nullptr) add(*node.proto);
  for (GraphId id = node.graph; id != 0; id = graph.graphs[id].parent) add(*graph.graphs[id].owner);
  std::erase(scopes, "");
  return scopes;
}

std::optional<ArgumentValue> attribute_of(const Node& node, std::string_view name) {
  if (node.proto == nullptr) return std::nullopt;
  if (const auto* attribute = find_attribute(*node.proto, name)) return value_of(*attribute);
  if (node.schema == nullptr) return std::nullopt;
  const auto found = node.schema->attributes().find(std::string(name));
  if (found == node.schema->attributes().end()) return std::nullopt;
  return value_of(found->second.default_value);
}

std::optional<double> number_of(const Node& node, std::string_view name) {
  const auto value = attribute_of(node, name);
  const double* number = value ? std::get_if<double>(&*value) : nullptr;
  return number == nullptr ? std::nullopt : std::optional(*number);
}

std::vector<std::int64_t> integers_of(const Node& node, std::string_view name) {
  const auto* attribute = find_attribute(*node.proto, name);
  if (attribute == nullptr) return {};
  return {attribute->ints().begin(), attribute->ints().end()};
}

int opset_since(const Node& node) {
  return node.schema == nullptr ? 0 : node.schema->since_version();
}

std::optional<std::vector<std::pair<std::int64_t, std::string>>> declared_shape(
    const Operand& port) {
  const proto::TypeProto* type = &port.declaration->type();
  if (type->has_optional_type()) type = &type->optional_type().elem_type();
  if (type->has_sequence_type()) type = &type->sequence_type().elem_type();
  if (!type->tensor_type().has_shape()) return std::nullopt;
  std::vector<std::pair<std::int64_t, std::string>> shape;
  for (const auto& size : type->tensor_type().shape().dim()) {
    shape.emplace_back(size.has_dim_value() ? size.dim_value() : -1, size.dim_param());
  }
  return shape;
}

const Value* input_of(const Graph& graph, const Node& node, std::size_t index) {
  if (index >= node.inputs.size() || node.inputs[index].value == kNone) return nullptr;
  return &graph.values[node.inputs[index].value];
}

int passes_over(const Graph& graph) {
  return std::ranges::max_element(graph.graphs, {}, &Subgraph::loops)->loops + 1;
}

bool is_product(const Node& node) { return in_families(node, "matmul conv attention rnn"); }

}  // namespace mezzo::onnx
