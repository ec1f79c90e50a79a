#include "cli/commands.h"

#include <format>
#include <sstream>
#include <string>

#include "cli/comparison_table.h"
#include "cli/option_values.h"
#include "cli/progress_bar.h"
#include "cli/terminal.h"
#include "core/embedded.h"
#include "core/formats.h"
#include "core/policy_changes.h"
#include "mezzo/onnx.h"
#include "onnx/plan/targets.h"
#include "report/printable.h"
#include "tune/folders.h"

namespace mezzo::cli {
namespace {

Policy policy_of(const Arguments& arguments) {
  return arguments.policy.empty() ? Policy() : Policy::load(arguments.policy);
}

std::vector<onnx::Report> convert_with_progress(const Arguments& arguments) {
  ProgressBar bar;
  onnx::ConvertOptions options = {
      .policy = policy_of(arguments),
      .low_io = parse_low_io(arguments.low_io),
      .data = arguments.data,
      .report = arguments.report,
      .onnxruntime = arguments.onnxruntime,
      .progress = [&bar](const onnx::Progress& progress) { bar.show(progress); },
      .metrics = parse_metrics(arguments.metrics),
      .provider = arguments.provider,
      .save_policy = arguments.save_policy,
  };
  if (!arguments.target.empty()) options.target = onnx::parse_target(arguments.target, "--target");
  if (options.target == onnx::Target::plugin) options.dtype = Dtype::bf16;
  if (!arguments.dtype.empty()) options.dtype = parse_low_dtype(arguments.dtype);
  if (!arguments.tolerance.empty()) options.tolerance = parse_tolerance(arguments.tolerance);
  if (!arguments.time_limit.empty())
    options.time_limit = parse_seconds("--time-limit", arguments.time_limit);
  if (std::filesystem::is_directory(arguments.input))
    return onnx::convert_folder(arguments.input, arguments.output, options);
  std::vector<onnx::Report> reports;
  reports.push_back(onnx::convert_file(arguments.input, arguments.output, options));
  return reports;
}

onnx::Report verify_with_progress(const Arguments& arguments) {
  ProgressBar bar;
  onnx::VerifyOptions options = {
      .data = arguments.data,
      .shapes = parse_shapes(arguments.shapes),
      .values = parse_values(arguments.values),
      .report = arguments.report,
      .onnxruntime = arguments.onnxruntime,
      .progress = [&bar](const onnx::Progress& progress) { bar.show(progress); },
      .metrics = parse_metrics(arguments.metrics),
      .provider = arguments.provider,
  };
  if (!arguments.target.empty()) options.target = onnx::parse_target(arguments.target, "--target");
  if (!arguments.tolerance.empty()) options.tolerance = parse_tolerance(arguments.tolerance);
  return onnx::verify(arguments.input, arguments.converted, options);
}

ExitStatus print_report(const onnx::Report& report, bool among_others = false) {
  for (const std::string& warning : report.warnings) {
    const bool needs_name = among_others && !warning.starts_with(report.model);
    print_warning(needs_name ? std::format("{}: {}", report.model, warning) : warning);
  }
  print_result(report.summary());
  return report.passed() ? ExitStatus::done : ExitStatus::tolerance_not_met;
}

ExitStatus convert(const Arguments& arguments) {
  try {
    const std::vector<onnx::Report> reports = convert_with_progress(arguments);
    for (const onnx::Report& report : reports) {
      if (&report != reports.data()) print_result("\n");
      print_report(report, reports.size() > 1);
    }
    return ExitStatus::done;
  } catch (const onnx::ToleranceError& error) {
    print_report(error.report());
    print_error(error.what());
    return ExitStatus::tolerance_not_met;
  }
}

void restore(const Arguments& arguments) {
  for (const std::string& warning : onnx::restore_file(arguments.input, arguments.output)) {
    print_warning(warning);
  }
  print_result(std::format("Wrote {} in fp32.", report::printable(arguments.output)));
}

void bench(const Arguments& arguments) {
  onnx::BenchOptions options = {.data = arguments.data,
                                .shapes = parse_shapes(arguments.shapes),
                                .values = parse_values(arguments.values),
                                .onnxruntime = arguments.onnxruntime};
  if (!arguments.threads.empty()) options.threads = parse_threads(arguments.threads);
  if (!arguments.seconds.empty()) options.seconds = parse_seconds("--seconds", arguments.seconds);
  if (!arguments.provider.empty()) options.provider = arguments.provider;
  const onnx::Comparison comparison = onnx::bench(arguments.input, arguments.converted, options);
  for (const std::string& warning : comparison.warnings) print_warning(warning);
  print_result(comparison_table(comparison));
}

std::string printable_lines(const std::string& text, std::string_view prefix = {}) {
  std::istringstream lines(text);
  std::string result;
  for (std::string line; std::getline(lines, line);) {
    result += std::format("{}{}\n", prefix, report::printable(line));
  }
  return result;
}

void show_policy(const Arguments& arguments) {
  if (arguments.policy.empty()) {
    print_result(default_policy_toml());
  } else {
    // What the canonical form leaves raw gets a \u escape, which TOML reads back.
    print_result(printable_lines(policy_of(arguments).changes()->toml));
  }
}

void check_policy(const Arguments& arguments) {
  Policy::load(arguments.policy);
  print_result(std::format("{} is a valid policy.", report::printable(arguments.policy)));
}

void explain_policy(const Arguments& arguments) {
  const Policy policy = policy_of(arguments);
  const std::vector<Dtype> dtypes = arguments.dtype.empty()
                                        ? std::vector{Dtype::fp16, Dtype::bf16}
                                        : std::vector{parse_low_dtype(arguments.dtype)};
  std::string text;
  for (const Dtype dtype : dtypes) {
    text += printable_lines(policy.explain(arguments.op, dtype, arguments.scope),
                            dtypes.size() > 1 ? std::format("{}  ", name_of(dtype)) : "");
  }
  print_result(text);
}

}  // namespace

ExitStatus run(const Arguments& arguments) {
  switch (arguments.command) {
    case Command::convert:
      return convert(arguments);
    case Command::verify:
      return print_report(verify_with_progress(arguments));
    case Command::restore:
      restore(arguments);
      break;
    case Command::bench:
      bench(arguments);
      break;
    case Command::policy_show:
      show_policy(arguments);
      break;
    case Command::policy_check:
      check_policy(arguments);
      break;
    case Command::policy_explain:
      explain_policy(arguments);
      break;
    case Command::print:
      print_result(arguments.text);
      break;
  }
  return ExitStatus::done;
}

}  // namespace mezzo::cli
