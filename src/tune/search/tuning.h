#pragma once

// Plans with the help of data.

#include <optional>

#include "onnx/plan/constraints.h"
#include "onnx/plan/plan.h"
#include "tune/run/judge.h"

namespace mezzo::onnx {

// With the original's run.
inline constexpr int kMostRuns = 30;

struct Tuned {
  Plan plan;
  Verdict verdict;  // Of a run of exactly that plan.
};

// Keeps in fp32 what the judge's reference saw leave the format's range. With a tolerance, searches
// until it is met; if it never is, returns the plan that came closest.
Tuned tune(const Model& model, const Graph& graph, const Constraints& constraints, Judge& judge,
           std::optional<double> tolerance);

}  // namespace mezzo::onnx
