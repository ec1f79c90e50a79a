#pragma once

// Fills in a report's nodes and tensors.

#include "mezzo/onnx_report.h"
#include "onnx/plan/fp32_constraints.h"
#include "onnx/plan/plan.h"
#include "tune/run/judge.h"

namespace mezzo::onnx {

struct Evidence {
  const Plan* plan = nullptr;  // Without one, the graph is described as it is.
  const Extents* extents = nullptr;
  const Observations* reference = nullptr;
  const Observations* converted = nullptr;
};

void describe(const Graph& graph, const Evidence& evidence, Report& report);

// All that a plan tells: not the casts, the sizes of the files or the runs.
Conversion sum_up(const Graph& graph, const Plan& plan, Target target);

// Of the graph as it is, or as the plan will make it.
PluginCoverage plugin_coverage(const Graph& graph, const Plan* plan = nullptr);

}  // namespace mezzo::onnx
