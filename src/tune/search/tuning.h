#pragma once

// Plans with the help of data.

#include <chrono>
#include <optional>

#include "onnx/plan/constraints.h"
#include "onnx/plan/plan.h"
#include "tune/run/judge.h"

namespace mezzo::onnx {

// With the original's run.
inline constexpr int kMostRuns = 30;

using Deadline = std::chrono::time_point<std::chrono::steady_clock, std::chrono::duration<double>>;

struct Tuned {
  Pins pins;
  Plan plan;        // Follows from the pins and the graph alone.
  Verdict verdict;  // Of a run of exactly that plan.
  bool out_of_time = false;
};

// Adds to `pins` what the judge's reference saw leave the format's range. If the judge has a
// tolerance, searches until it is met; if it never is, returns the plan that came closest.
Tuned tune(const Model& model, const Graph& graph, const Constraints& constraints, Pins pins,
           Judge& judge, std::optional<Deadline> deadline);

}  // namespace mezzo::onnx
