#pragma once

#include "onnx/graph/graph.h"
#include "onnx/io/model.h"

namespace mezzo::onnx {

// Turns each CastLike of known type into a Cast, and drops the casts between equal floating types.
// Returns the index of the result.
Graph simplify_casts(Model& model);

}  // namespace mezzo::onnx
