#pragma once

// Note [Emulation]
// ONNX Runtime's CPU provider cannot judge a 16-bit model: it runs fp16 ops in fp32 and drops the
// casts between them, and it has no bf16 arithmetic. So the model is widened to fp32, and each
// floating tensor passes through a probe, an op of mezzo's own that rounds it to its true type and
// takes note of it. That is 16-bit arithmetic with fp32 accumulators. Unlike extra outputs, probes
// reach into subgraphs and keep no tensor alive. Where a target sums in 16 bits, a second op comes
// between the node and its probe, and computes the result again in the target's way.

#include <vector>

#include "mezzo/dtype.h"
#include "onnx/graph/graph.h"
#include "onnx/io/model.h"
#include "onnx/plan/targets.h"

namespace mezzo::onnx {

// These ops have one fp32 output, and the number of their site in an integer attribute.
inline constexpr const char* kEmulationDomain = "mezzo";
inline constexpr const char* kSiteAttribute = "site";
inline constexpr const char* kProbeOp = "Probe";

// A Scan needs the ranks of its body's results, and the runtime infers more of them than ONNX does.
// So this kind of probe tells the runtime that its output has the shape of its second input.
inline constexpr const char* kShapedProbeOp = "ShapedProbe";

// Its inputs are the node's result, up to three of the node's floating inputs, and its axes.
inline constexpr const char* kSumOp = "Sum";
inline constexpr std::size_t kSumInputs = 5;

struct ProbeSite {
  ValueId value = kNone;  // Without one, the probe only tells that its graph ran.
  GraphId graph = 0;
  Dtype dtype = Dtype::fp32;
  bool open = false;  // Its rank is known, but not its size.
};

struct SumSite {
  const Node* node = nullptr;
  Summation summation;
};

struct Sites {
  std::vector<ProbeSite> probes;  // In running order.
  std::vector<SumSite> sums;
};

// So that two models draw the same numbers.
void seed_random_ops(const Graph& graph);

// Seeds the random ops too. The outputs keep their order, but not their names.
Sites emulate(Model& model, const Graph& graph, std::vector<SumSite> sums);

// A model whose one output is an empty sequence, which ONNX Runtime has no other way to make.
Model empty_sequence_model(std::int32_t element);

}  // namespace mezzo::onnx
