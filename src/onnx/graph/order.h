#pragma once

#include "onnx/io/model.h"

namespace mezzo::onnx {

// Puts the nodes of every graph in running order. Nodes that are in order stay so,
// and any other moves to just before its first use. So a pass may add its nodes at the end.
// Throws InputError for a cycle.
void sort_nodes(Model& model);

}  // namespace mezzo::onnx
