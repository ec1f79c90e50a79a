#pragma once

// Note [Emulation]
// ONNX Runtime's CPU provider cannot judge a 16-bit model: it runs fp16 ops in fp32 and drops the
// casts between them, and it has no bf16 arithmetic. So the model is widened to fp32, and each
// floating tensor passes through a probe, an op of mezzo's own that rounds it to its true type and
// takes note of it. That is 16-bit arithmetic with fp32 accumulators. Unlike extra outputs, probes
// reach into subgraphs and keep no tensor alive.

#include <vector>

#include "mezzo/dtype.h"
#include "onnx/graph/graph.h"

namespace mezzo::onnx {

// A probe has one fp32 input and output, and its number in an integer attribute.
inline constexpr const char* kProbeDomain = "mezzo";
inline constexpr const char* kProbeOp = "Probe";
inline constexpr const char* kProbeAttribute = "site";

struct ProbePoint {
  ValueId value = kNone;  // Without one, the probe only tells that its graph ran.
  GraphId graph = 0;
  Dtype dtype = Dtype::fp32;
};

// Returns the probes in running order. Random ops get seeds, so that two models draw the same
// numbers. The outputs keep their order, but not their names.
std::vector<ProbePoint> emulate(Model& model, const Graph& graph);

// A model whose one output is an empty sequence, which ONNX Runtime has no other way to make.
Model empty_sequence_model(std::int32_t element);

}  // namespace mezzo::onnx
