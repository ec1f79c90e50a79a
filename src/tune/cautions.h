#pragma once

// Warnings about a result that is valid, but may not be what the user takes it for.

#include "mezzo/onnx.h"
#include "onnx/plan/plan.h"
#include "tune/run/judge.h"

namespace mezzo::onnx {

inline constexpr const char* kNothingToCompare =
    "the original's outputs hold no finite number, so the error tells nothing; use other inputs";

// The report must have its nodes.
void caution_about_plan(const Graph& graph, const Plan& plan, Target target, Report& report);

// About the nodes that had 16 bits before, and about a provider that is another target's.
void caution_about_target(const Model& model, const Graph& graph, const ConvertOptions& options,
                          Report& report);

void caution_about_samples(const Judge& judge, Report& report);

}  // namespace mezzo::onnx
