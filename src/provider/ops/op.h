#pragma once

// The ops that the provider computes, as they are from opset 13 on, before which a model has no
// bf16. Each is a function that plans one node. See Note [Plans] and Note [Lazy tensors].

#include <span>
#include <string_view>

#include "provider/contract.h"
#include "provider/program/copy.h"

namespace mezzo::provider {

// One node, while it is planned. Its errors are InputErrors, which need not name it.
struct Call {
  Planner& planner;
  const Attributes& attributes;
  Tensors inputs;                  // One that is left out has no type.
  std::span<const Tensor> packs;   // By input. An input that is packed here has only its shape.
  std::span<const Element> types;  // Of the outputs, to which the caller converts them.
  Tensors outputs;

  [[nodiscard]] bool has(std::size_t index) const {
    return index < inputs.size() && inputs[index].type != Element::other;
  }
  [[nodiscard]] bool wants(std::size_t index) const {
    return index < types.size() && types[index] != Element::other;
  }

  // Once only, so that a lazy tensor is not stored for the sake of this list.
  Tensor take(std::size_t index);

  [[nodiscard]] Tensor pack(std::size_t index) const {
    return index < packs.size() ? packs[index] : Tensor();
  }

  // Of that input, or else of the attribute that older opsets have in its place.
  Integers integers(std::size_t index, std::string_view attribute = "");

  Tensor apply(kernels::Operation operation, Argument a, Argument b = {}, Argument c = {});
  void give(Tensor output) { outputs.push_back(std::move(output)); }
};

enum class Role : std::uint8_t {
  computes,
  multiplies,  // It rounds its operands to bf16.
  moves,       // The CPU provider has it in bf16 too.
};

struct Op {
  std::string_view name;
  // A letter for each input, of which the last repeats:
  //   f  floating     w  floating, and packed once if it is constant
  //   i  integer      k  floating, and read while planning
  //   b  boolean      a  any of those, where integers make the node one of integers
  //   x  any of those, which is converted
  //   *  any type at all, of which only the shape is read
  //   -  left out
  std::string_view inputs;
  void (*plan)(Call&);
  Role role;
  std::string_view outputs;
  bool (*accepts)(const Attributes&);
  Tensor (*pack)(Planner&, const Attributes&, const Tensor&);

  constexpr Op(std::string_view its_name, std::string_view its_inputs, decltype(plan) its_plan,
               Role its_role = Role::computes, std::string_view its_outputs = "a-",
               decltype(accepts) its_test = nullptr, decltype(pack) its_packer = nullptr)
      : name(its_name),
        inputs(its_inputs),
        plan(its_plan),
        role(its_role),
        outputs(its_outputs),
        accepts(its_test),
        pack(its_packer) {}

  [[nodiscard]] char input(std::size_t index) const {
    return inputs[std::min(index, inputs.size() - 1)];
  }
};

// Null unless the provider can compute such a node.
const Op* find_op(const Signature& signature);

// Those are computed while planning, and so are worth taking only for arithmetic on shapes.
bool is_of_integers(const Op& op, const Signature& signature);

// Each from the file of its name.
std::span<const Op> attention_ops();
std::span<const Op> convolution_ops();
std::span<const Op> elementwise_ops();
std::span<const Op> integer_ops();
std::span<const Op> matmul_ops();
std::span<const Op> movement_ops();
std::span<const Op> norm_ops();
std::span<const Op> pooling_ops();
std::span<const Op> recurrent_ops();
std::span<const Op> reduction_ops();
std::span<const Op> resize_ops();
std::span<const Op> rotary_ops();
std::span<const Op> view_ops();

// A vector as the channels of a tensor of that rank. Throws InputError.
Tensor per_channel(Tensor vector, std::size_t channels, std::size_t rank);

// With a scale or a bias, which must not enlarge `x` as broadcasting could.
Tensor adjusted(Call& call, kernels::Operation operation, Tensor x, Tensor parameter);

}  // namespace mezzo::provider
