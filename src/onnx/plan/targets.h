#pragma once

// Which 16-bit kernels a target has, and in which type they sum. Whether one is safe to use is for
// the policy to say.

#include <cstdint>
#include <optional>
#include <string_view>

#include "mezzo/onnx.h"
#include "onnx/graph/graph.h"

namespace mezzo::onnx {

// How a kernel adds up terms in fp16. It rounds the sum after each `step` terms. A long sum is
// dealt out to `lanes` partial sums, which are then added in pairs.
struct Summation {
  int step = 1;
  int lanes = 1;
  // It reads vectors of up to four, as the length allows. Only whole vectors make a `step`, and
  // each of a softmax's lanes is such a vector.
  bool vectorized = false;
};

// The cheapest way to a sum in fp32, for a node whose own fp16 kernel will not do.
enum class Widening : std::uint8_t {
  whole,     // The node is in fp32, and so are its weights.
  weights,   // The node is in fp32, and widens weights that are stored in 16 bits.
  operands,  // It widens all its operands, and the runtime fuses those casts into the kernel.
};

struct TargetTraits {
  std::string_view name;
  Widening widening = Widening::whole;
  bool fuses_norms = false;  // As `find_same_type_groups` explains.
  bool has_bf16 = true;
};

TargetTraits traits_of(Target target);

// Takes a name in any case. Throws InputError, which names `argument`.
Target parse_target(std::string_view name, std::string_view argument);

enum class Support : std::uint8_t {
  runs,
  falls_back,  // To the CPU, with copies both ways.
  fails,       // The model does not load, stops, or gives wrong numbers.
};

// Asked only of a node whose schema allows the type.
Support support_of(Target target, const Graph& graph, const Node& node, Dtype dtype);

// Nothing if the node sums in fp32, or sums nothing.
std::optional<Summation> narrow_sum_of(Target target, const Node& node, Dtype dtype);

// Whether the node's kernel computes its op's formula in fp16, step by step, and so loses the
// digits of a small result.
bool rounds_each_step(Target target, const Node& node, Dtype dtype);

// Whether that costs several percent on everyday inputs.
bool loses_digits(Target target, const Node& node, Dtype dtype);

// The largest input that the node's kernel takes without an overflow inside it.
double largest_input(Target target, const Node& node, Dtype dtype);

}  // namespace mezzo::onnx
