#pragma once

// The ops of both frameworks and their families, from policies/ops.toml. An op's name is always
// qualified here: "aten::mm", "onnx::MatMul", "mylib::fused".

#include <string>
#include <string_view>
#include <vector>

namespace mezzo {

struct KnownOp {
  std::string name;
  std::string family;
  bool fixed = false;       // No policy can cast it.
  std::string replacement;  // What to use where it is banned; may be empty.
};

// In alphabetical order.
const std::vector<KnownOp>& known_ops();

// Null for a custom op.
const KnownOp* find_op(std::string_view name);

// "aten::exp_" is known as "aten::exp".
std::string canonical_op_name(std::string_view name);

// The ops that a name in a policy stands for: a family, a qualified name, or a bare name in
// either framework. Throws InputError for any other, with `place` (" in [fp16].fp32") after it.
std::vector<std::string> ops_named(std::string_view name, std::string_view place = {});

// Whether a glob matches the op's qualified name, its bare name or its family.
bool op_matches(std::string_view glob, std::string_view op);

}  // namespace mezzo
