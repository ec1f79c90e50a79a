#pragma once

// A report as strict JSON, with the keys of the structs. An empty optional is null. What JSON
// cannot hold is spelled without loss:
//   - a number that is not finite is the string "inf", "-inf" or "nan";
//   - a policy is the text of its file;
//   - a text that is not UTF-8 is an object with its bytes, {"hex": "61ff"}.

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "mezzo/onnx_report.h"

namespace mezzo::onnx {

inline constexpr std::string_view kReportFormat = "mezzo-report";
inline constexpr std::int64_t kReportVersion = 1;

std::string report_to_json(const Report& report);

// Throws InputError, which cites `origin`. Keys that it does not know are ignored.
Report report_from_json(std::string_view text, std::string_view origin);

// Each struct's keys and members, for the writer and the reader alike.
template <class Struct>
inline constexpr auto kFields = std::tuple();

template <>
inline constexpr auto kFields<NodeReport> = std::tuple{
    std::pair("name", &NodeReport::name),     std::pair("op", &NodeReport::op),
    std::pair("graph", &NodeReport::graph),   std::pair("dtype", &NodeReport::dtype),
    std::pair("reason", &NodeReport::reason),
};

template <>
inline constexpr auto kFields<Range> = std::tuple{
    std::pair("smallest", &Range::smallest),
    std::pair("typical", &Range::typical),
    std::pair("largest", &Range::largest),
};

template <>
inline constexpr auto kFields<TensorReport> = std::tuple{
    std::pair("name", &TensorReport::name),
    std::pair("graph", &TensorReport::graph),
    std::pair("node", &TensorReport::node),
    std::pair("dtype", &TensorReport::dtype),
    std::pair("weight", &TensorReport::weight),
    std::pair("range", &TensorReport::range),
    std::pair("error", &TensorReport::error),
    std::pair("error_share", &TensorReport::error_share),
};

template <>
inline constexpr auto kFields<PluginCoverage> = std::tuple{
    std::pair("arithmetic", &PluginCoverage::arithmetic),
    std::pair("fallbacks", &PluginCoverage::fallbacks),
};

template <>
inline constexpr auto kFields<Conversion> = std::tuple{
    std::pair("dtype", &Conversion::dtype),
    std::pair("target", &Conversion::target),
    std::pair("weight_bytes", &Conversion::weight_bytes),
    std::pair("low_weight_bytes", &Conversion::low_weight_bytes),
    std::pair("low_arithmetic", &Conversion::low_arithmetic),
    std::pair("casts", &Conversion::casts),
    std::pair("bytes_before", &Conversion::bytes_before),
    std::pair("bytes_after", &Conversion::bytes_after),
    std::pair("runs", &Conversion::runs),
    std::pair("moved", &Conversion::moved),
    std::pair("plugin", &Conversion::plugin),
};

template <>
inline constexpr auto kFields<OutputError> = std::tuple{
    std::pair("name", &OutputError::name),
    std::pair("error", &OutputError::error),
    std::pair("metric", &OutputError::metric),
    std::pair("tolerance", &OutputError::tolerance),
};

template <>
inline constexpr auto kFields<NarrowSums> = std::tuple{
    std::pair("error", &NarrowSums::error),
    std::pair("nodes", &NarrowSums::nodes),
};

template <>
inline constexpr auto kFields<Verification> = std::tuple{
    std::pair("samples", &Verification::samples),
    std::pair("synthetic", &Verification::synthetic),
    std::pair("error", &Verification::error),
    std::pair("tolerance", &Verification::tolerance),
    std::pair("outputs", &Verification::outputs),
    std::pair("first_overflow", &Verification::first_overflow),
    std::pair("branches_not_run", &Verification::branches_not_run),
    std::pair("target", &Verification::target),
    std::pair("provider", &Verification::provider),
    std::pair("no_kernel", &Verification::no_kernel),
    std::pair("narrow_sums", &Verification::narrow_sums),
};

template <>
inline constexpr auto kFields<Report> = std::tuple{
    std::pair("model", &Report::model),
    std::pair("conversion", &Report::conversion),
    std::pair("verification", &Report::verification),
    std::pair("warnings", &Report::warnings),
    std::pair("nodes", &Report::nodes),
    std::pair("tensors", &Report::tensors),
    std::pair("policy", &Report::policy),
};

template <class Struct>
concept HasFields = (std::tuple_size_v<decltype(kFields<Struct>)> > 0);

}  // namespace mezzo::onnx
