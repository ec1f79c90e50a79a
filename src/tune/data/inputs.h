#pragma once

// Questions about a model's inputs that every source of samples asks.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "onnx/graph/graph.h"
#include "tune/data/samples.h"

namespace mezzo::onnx {

std::vector<Input> inputs_of(const Graph& graph);
std::vector<std::string> outputs_of(const Graph& graph);

// Null if there is none.
const Input* find_input(std::span<const Input> inputs, std::string_view name);

// `the model has no input "x"`, and a suggestion.
std::string no_such_input(std::span<const Input> inputs, std::string_view name);

// Throws InputError for a kind that mezzo cannot feed.
void require_feedable(const Input& input);

// -1 for an open dimension. Some exporters write those as negative sizes.
std::int64_t fixed_size(const Dimension& dimension);

// Whether the rank and the fixed dimensions agree, as far as the model states them.
bool shape_fits(const Input& input, std::span<const std::int64_t> shape);

// "[batch, 3, ?]".
std::string declared_shape(const Input& input);

}  // namespace mezzo::onnx
