#pragma once

// What ONNX's schemas say, and what ONNX Runtime's say of its fused ops.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "onnx/io/model.h"

namespace onnx {
class ISchemaRegistry;
}

namespace mezzo::onnx {

// ONNX's registry is shared with whatever else the process does, so the fused ops stay out of it.
const proto::ISchemaRegistry& schema_registry();

// Null for an op that mezzo has no schema of.
const proto::OpSchema* find_schema(const std::string& op, const std::string& domain, int opset);

int newest_opset();

enum class Side : std::uint8_t { input, output };

// Operands with the same variable have the same type. Empty if this one is tied to no other.
std::string_view type_variable(const proto::OpSchema& schema, Side side, std::size_t index);

// `type` is spelled as in a schema, "seq(tensor(float16))".
bool accepts(const proto::OpSchema& schema, Side side, std::size_t index, std::string_view type);
bool accepts_anywhere(const proto::OpSchema& schema, std::string_view type);

// ONNX's checker, without inference. Returns its complaint.
std::optional<std::string> check_structure(const Model& model);

}  // namespace mezzo::onnx
