#pragma once

// What the summary and the page both draw from a report. Views and pointers point into it.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "mezzo/onnx_report.h"

namespace mezzo::onnx {

inline constexpr std::string_view kSyntheticNote =
    "The inputs are synthetic: real data may give other errors.";

// The nodes that are in fp32 for one reason.
struct Fp32Group {
  std::string_view reason;
  std::vector<const NodeReport*> nodes;  // In running order.
};

// Most nodes first.
std::vector<Fp32Group> fp32_groups(const Report& report);

// "Pow (25), Sqrt (25) and 2 other ops", the commonest first. Ops with a domain are always named,
// and do not count towards `most`.
std::string list_ops(std::span<const NodeReport* const> nodes, size_t most);

// "98% of the arithmetic; the CPU provider runs Einsum, TopK".
std::string share_and_fallbacks(const PluginCoverage& coverage);

std::int64_t count_low_nodes(const Report& report);

// The conversion's type, or else the first 16-bit type among the tensors and nodes, or else fp16.
Dtype low_format(const Report& report);

// The tensors that add error, the largest share first.
std::vector<const TensorReport*> error_sources(const Report& report);

// Those that fail first, and then the worst. NaN is worse than any number.
std::vector<const OutputError*> worst_outputs(const Verification& verification);

// How many runs the search took, or 0 if there was none.
std::int64_t search_runs(const Report& report);

// One sentence: what ran the converted model.
std::string method(const Verification& verification);

// One sentence on sums in 16 bits, which the list of their nodes follows. Empty if none would fail.
std::string narrow_sums_caution(const Verification& verification);

// Its name, and its metric unless that is the usual one.
std::string label_of(const OutputError& output);

// One sentence: the worst error against the tolerance.
std::string verdict(const Report& report, const Verification& verification);

}  // namespace mezzo::onnx
