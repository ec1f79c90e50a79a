#include "provider/idioms.h"

#include <algorithm>

#include "provider/program/planner.h"

namespace mezzo::provider {
namespace {

struct Match {
  std::string_view op;
  Operand input;
  std::vector<const Node*> parts;  // All but the last node.
  decltype(Attributes::values) attributes;
};

bool is_mean_of_last_axis(const Graph& graph, const Node& node) {
  Attributes::List axes = node.attributes.list("axes");
  if (const auto given = graph.constant(node.input(1)); given && count_of(given->shape) == 1) {
    axes = {integer_at(given->buffer->data, given->type, 0)};
  }
  const Operand input = node.inputs[0];
  return input && axes.size() == 1 && (axes[0] == -1 || axes[0] + 1 == graph.values[*input].rank);
}

class Matcher {
 public:
  explicit Matcher(const Graph& graph) : graph_(graph) {}

  // Of the idiom that ends in `last`.
  [[nodiscard]] std::optional<Match> find(const Node& last) const {
    for (auto match : {flat_softmax(last), layer_norm(last), rms_norm(last)}) {
      if (match && graph_.is_floating(match->input) && is_closed(*match, last)) return match;
    }
    return std::nullopt;
  }

 private:
  [[nodiscard]] const Node* writer(const Node* reader, std::size_t input,
                                   std::string_view op) const {
    const Node* node = reader == nullptr ? nullptr : graph_.producer(reader->input(input));
    return node != nullptr && node->op == op ? node : nullptr;
  }

  [[nodiscard]] std::optional<float> number(const Node& reader, std::size_t input) const {
    const Operand value = reader.input(input);
    const auto tensor = graph_.is_floating(value) ? graph_.constant(value) : std::nullopt;
    if (!tensor || tensor->rank() > 1 || count_of(tensor->shape) != 1) return std::nullopt;
    return static_cast<float>(number_at(tensor->buffer->data, tensor->type, 0));
  }

  [[nodiscard]] const Node* mean(const Node* reader, std::size_t input) const {
    const Node* node = writer(reader, input, "ReduceMean");
    const bool fits = node != nullptr && is_mean_of_last_axis(graph_, *node) &&
                      node->attributes.integer("keepdims", 1) != 0;
    return fits ? node : nullptr;
  }

  // x / Sqrt(mean(x ** 2) + epsilon), or x times the reciprocal of that root.
  [[nodiscard]] std::optional<Match> rms_norm(const Node& last) const {
    const Node* inverse = writer(&last, 1, "Reciprocal");
    const Node* quotient = writer(&last, 1, "Div");
    if (inverse == nullptr && quotient != nullptr && number(*quotient, 0) == 1) inverse = quotient;
    if (last.op != (inverse == nullptr ? "Div" : "Mul")) return std::nullopt;
    const Node* divider = inverse == nullptr ? &last : inverse;
    const Node* root = writer(divider, divider->inputs.size() - 1, "Sqrt");
    const Node* sum = writer(root, 0, "Add");
    const Node* average = mean(sum, 0);
    const Node* square = writer(average, 0, "Pow");
    if (square == nullptr || number(*square, 1) != 2 || square->inputs[0] != last.inputs[0])
      return {};
    const auto epsilon = number(*sum, 1);
    if (!epsilon) return std::nullopt;
    Match match = {.op = kRescale,
                   .input = last.inputs[0],
                   .parts = {root, sum, average, square},
                   .attributes = {{"epsilon", *epsilon}}};
    if (inverse != nullptr) match.parts.push_back(inverse);
    return match;
  }

  // The same of x - mean(x).
  [[nodiscard]] std::optional<Match> layer_norm(const Node& last) const {
    const Node* difference = writer(&last, 0, "Sub");
    const Node* average = mean(difference, 1);
    if (average == nullptr || average->inputs[0] != difference->inputs[0]) return std::nullopt;
    auto match = rms_norm(last);
    if (!match) return std::nullopt;
    match->op = kStandardize;
    match->input = difference->inputs[0];
    match->parts.insert(match->parts.end(), {difference, average});
    return match;
  }

  // Reshape(Softmax(Flatten(x)), Shape(x)).
  [[nodiscard]] std::optional<Match> flat_softmax(const Node& last) const {
    const Node* softmax = writer(&last, 0, "Softmax");
    const Node* flatten = writer(softmax, 0, "Flatten");
    const Node* shape = writer(&last, 1, "Shape");
    if (last.op != "Reshape" || flatten == nullptr || shape == nullptr ||
        shape->inputs != flatten->inputs || shape->attributes.integer("start") != 0 ||
        shape->attributes.values.contains("end") ||
        std::abs(softmax->attributes.integer("axis", -1)) != 1) {
      return std::nullopt;
    }
    return Match{.op = kFlatSoftmax,
                 .input = flatten->inputs[0],
                 .parts = {softmax, flatten, shape},
                 .attributes = {{"axis", flatten->attributes.integer("axis", 1)}}};
  }

  // Nothing else reads what its parts write.
  [[nodiscard]] bool is_closed(const Match& match, const Node& last) const {
    const auto is_inside = [&](std::size_t id) {
      return &graph_.nodes[id] == &last || std::ranges::count(match.parts, &graph_.nodes[id]) > 0;
    };
    return std::ranges::all_of(match.parts, [&](const Node* part) {
      const Operand output = part->outputs[0];
      return output && !graph_.values[*output].is_output &&
             std::ranges::all_of(graph_.values[*output].consumers, is_inside);
    });
  }

  const Graph& graph_;
};

}  // namespace

void join_idioms(Graph& graph) {
  for (Node& last : graph.nodes) {
    auto match = Matcher(graph).find(last);
    if (!match) continue;
    for (const Node* part : match->parts) {
      last.handles.push_back(part->handles.front());
      graph.nodes[part - graph.nodes.data()] = {};
    }
    last.op = match->op;
    last.inputs = {match->input};
    last.attributes.values = std::move(match->attributes);
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.handles.empty(); });
  graph.link();
}

}  // namespace mezzo::provider
