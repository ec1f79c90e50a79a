// The only file that includes CLI11, which is slow to compile.

#include "cli/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <filesystem>
#include <format>
#include <utility>

#include "core/text.h"
#include "mezzo/error.h"

namespace mezzo::cli {
namespace {

// An empty value, as from an unset shell variable, must not pass for an option left out.
std::string refuse_empty(const std::string& value) {
  return value.empty() ? "the value is empty" : "";
}

CLI::Option* add_text(CLI::App& app, const std::string& names, const std::string& placeholder,
                      std::string& text, const std::string& help) {
  return app.add_option(names, text, help)->option_text(placeholder)->check(refuse_empty);
}

// Takes one value each time that it is given.
CLI::Option* add_list(CLI::App& app, const std::string& names, const std::string& placeholder,
                      std::vector<std::string>& list, const std::string& help) {
  const auto store = [&list](const CLI::results_t& values) {
    list = values;
    return true;
  };
  return app.add_option(names, CLI::callback_t(store), help)->option_text(placeholder)->take_all();
}

CLI::App& add_command(CLI::App& parent, const std::string& name, const std::string& help,
                      Command command, Arguments& arguments) {
  CLI::App& app = *parent.add_subcommand(name, help);
  app.callback([&arguments, command] { arguments.command = command; });
  return app;
}

void add_output(CLI::App& app, Arguments& arguments) {
  add_text(app, "-o,--output", "OUT.onnx", arguments.output,
           "Where to write the result; may be the input")
      ->required();
}

void add_policy_option(CLI::App& app, Arguments& arguments) {
  add_text(app, "--policy", "FILE.toml", arguments.policy, "Changes to the built-in policy");
}

void add_runtime(CLI::App& app, Arguments& arguments) {
  add_text(app, "--onnxruntime", "LIB", arguments.onnxruntime,
           "ONNX Runtime's shared library (default: the installed one)");
}

void add_target(CLI::App& app, Arguments& arguments, const std::string& absent) {
  add_text(
      app, "--target", "NAME", arguments.target,
      std::format(
          "Whose kernels and sums: generic, cpu, webgpu, cuda, tensorrt or plugin (default: {})",
          absent));
}

void add_provider(CLI::App& app, Arguments& arguments) {
  add_text(app, "--provider", "NAME", arguments.provider,
           "Run in this provider of ONNX Runtime: webgpu, cuda, mezzo, or any other that it has");
}

void add_measuring(CLI::App& app, Arguments& arguments) {
  add_list(app, "--metric", "[OUTPUT=]NAME[:TOLERANCE]", arguments.metrics,
           "How to measure the error: l2, channel, cosine, top1, kl or spectral; may be repeated");
  add_provider(app, arguments);
  add_text(app, "--report", "FILE", arguments.report,
           "Write every node's type, ranges and errors to a .json or .html");
  add_runtime(app, arguments);
}

// A bare --low-io in front of the model takes the model's path for its globs.
void reclaim_input(Arguments& arguments) {
  if (!arguments.input.empty()) return;
  const auto model = std::ranges::find_if(arguments.low_io, [](const std::string& value) {
    std::error_code ignored;
    return lowercase(value).ends_with(".onnx") || std::filesystem::exists(value, ignored);
  });
  if (model == arguments.low_io.end()) throw CLI::RequiredError("IN.onnx");
  arguments.input = std::exchange(*model, "*");
}

void add_convert(CLI::App& parent, Arguments& arguments) {
  CLI::App& app = *parent.add_subcommand("convert", "Convert an ONNX model to fp16 or bf16");
  app.usage(
      "Usage: mezzo convert IN.onnx -o OUT.onnx [OPTIONS]\n"
      "       mezzo convert FOLDER -o FOLDER [OPTIONS]");
  app.callback([&arguments] {
    arguments.command = Command::convert;
    reclaim_input(arguments);
  });
  add_text(app, "IN.onnx", " ", arguments.input, "The model, or a folder with models");
  add_output(app, arguments);
  add_text(app, "--dtype", "fp16|bf16", arguments.dtype,
           "The 16-bit type (default: fp16, or bf16 for the plugin)");
  add_policy_option(app, arguments);
  add_target(app, arguments, "generic");
  add_list(app, "--low-io", "[GLOBS]", arguments.low_io,
           "Give 16 bits to the inputs and outputs that match these comma-separated globs, or "
           "with none to all")
      ->expected(0, 1)
      ->default_str("*");
  CLI::Option* data = add_text(app, "--data", "FEEDS.npz|DIR", arguments.data,
                               "Inputs to measure ranges on, and to verify the result with: an "
                               ".npz, or a folder of them or of test_data_set_* folders");
  add_text(app, "--tolerance", "ERROR", arguments.tolerance,
           "With --data: search for a plan whose relative error is at most this, such as 1e-2")
      ->needs(data);
  add_text(app, "--time-limit", "SECONDS", arguments.time_limit,
           "End the search after this long, with the best plan so far");
  add_text(app, "--save-policy", "FILE.toml", arguments.save_policy,
           "Write a policy that gives the same model again with no data");
  add_measuring(app, arguments);
}

void add_models_and_inputs(CLI::App& app, Arguments& arguments) {
  add_text(app, "ORIGINAL.onnx", " ", arguments.input, "The model in fp32")->required();
  add_text(app, "CONVERTED.onnx", " ", arguments.converted, "The model to judge")->required();
  CLI::Option* data = add_text(app, "--data", "FEEDS.npz|DIR", arguments.data,
                               "An .npz, or a folder of them or of test_data_set_* folders "
                               "(default: synthetic inputs)");
  add_list(app, "--shape", "NAME=1x128", arguments.shapes,
           "A synthetic input's shape, or a named dimension's size; may be repeated")
      ->excludes(data);
  add_list(app, "--value", "NAME=1", arguments.values,
           "Fill a synthetic input with this number; may be repeated")
      ->excludes(data);
}

void add_verify(CLI::App& parent, Arguments& arguments) {
  CLI::App& app = add_command(parent, "verify",
                              "Measure a converted model's error, emulated or in a real provider",
                              Command::verify, arguments);
  app.usage("Usage: mezzo verify ORIGINAL.onnx CONVERTED.onnx [OPTIONS]");
  add_models_and_inputs(app, arguments);
  add_text(app, "--tolerance", "ERROR", arguments.tolerance,
           "The largest relative error that passes (default: 1e-2)");
  add_target(app, arguments, "the one that the model was converted for");
  add_measuring(app, arguments);
}

void add_bench(CLI::App& parent, Arguments& arguments) {
  CLI::App& app =
      add_command(parent, "bench", "Compare two models' speed, memory and results on this machine",
                  Command::bench, arguments);
  app.usage("Usage: mezzo bench ORIGINAL.onnx CONVERTED.onnx [OPTIONS]");
  add_models_and_inputs(app, arguments);
  add_text(app, "--threads", "N", arguments.threads, "For each model (default: one for each core)");
  add_text(app, "--seconds", "S", arguments.seconds, "How long to time each model (default: 3)");
  add_provider(app, arguments);
  add_runtime(app, arguments);
}

void add_restore(CLI::App& parent, Arguments& arguments) {
  CLI::App& app = add_command(parent, "restore", "Turn an fp16, bf16 or mixed model into fp32",
                              Command::restore, arguments);
  app.usage("Usage: mezzo restore IN.onnx -o OUT.onnx");
  add_text(app, "IN.onnx", " ", arguments.input, "The model")->required();
  add_output(app, arguments);
}

void add_policy(CLI::App& parent, Arguments& arguments) {
  CLI::App& policy = *parent.add_subcommand("policy", "Show, check or explain a policy");
  policy.usage("Usage: mezzo policy show|check|explain ...");

  CLI::App& show = add_command(policy, "show", "Print the built-in policy, or a file's changes",
                               Command::policy_show, arguments);
  show.usage("Usage: mezzo policy show [FILE]");
  add_text(show, "FILE", " ", arguments.policy, "A policy to print in canonical form");

  CLI::App& check =
      add_command(policy, "check", "Validate a policy file", Command::policy_check, arguments);
  check.usage("Usage: mezzo policy check FILE");
  add_text(check, "FILE", " ", arguments.policy, "The policy")->required();

  CLI::App& explain = add_command(policy, "explain", "Say which class an op gets, and why",
                                  Command::policy_explain, arguments);
  explain.usage("Usage: mezzo policy explain OP [OPTIONS]");
  add_text(explain, "OP", " ", arguments.op, "An op or a family: onnx::Exp, aten::mm, softmax")
      ->required();
  add_policy_option(explain, arguments);
  add_text(explain, "--dtype", "fp16|bf16", arguments.dtype, "The 16-bit type (default: both)");
  explain.add_option("--scope", arguments.scope, "A module path or a node's name")
      ->option_text("NAME");
}

// The innermost command that was named, and the words that name it.
std::pair<const CLI::App*, std::string> innermost(const CLI::App& root) {
  const CLI::App* app = &root;
  std::string words = root.get_name();
  while (!app->get_subcommands().empty()) {
    app = app->get_subcommands().front();
    words += " " + app->get_name();
  }
  return {app, words};
}

[[noreturn]] void refuse(const CLI::App& root, std::string problem) {
  const auto [app, words] = innermost(root);
  std::vector<std::string> commands;
  for (const CLI::App* command : app->get_subcommands({})) commands.push_back(command->get_name());
  const std::vector<std::string> unknown = app->remaining();
  if (!commands.empty() && unknown.empty()) {
    problem = "a command is required: " + suggest("", commands);
  } else if (!commands.empty() && !unknown.front().starts_with('-')) {
    throw InputError(std::format(R"(unknown command "{}"; {})", unknown.front(),
                                 suggest(unknown.front(), commands)));
  } else if (!unknown.empty()) {
    problem = std::format(R"(unexpected argument "{}")", unknown.front());
  }
  throw InputError(std::format(R"({}; see "{} --help")", problem, words));
}

}  // namespace

Arguments parse_arguments(int argc, const char* const* argv) {
  Arguments arguments;
  CLI::App app("Automatic mixed precision that checks itself.", "mezzo");
  app.set_version_flag("--version", "mezzo " MEZZO_VERSION, "Print the version");
  app.set_help_flag("-h,--help", "Print this help");
  app.footer("Exit status: 0 done, 1 tolerance not met, 2 bad input or usage.");
  app.require_subcommand(0, 1);
  add_convert(app, arguments);
  add_verify(app, arguments);
  add_restore(app, arguments);
  add_bench(app, arguments);
  add_policy(app, arguments);
  app.usage("Usage: mezzo COMMAND ...");
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return {.text = app.help()};
  } catch (const CLI::CallForVersion&) {
    return {.text = app.version()};
  } catch (const CLI::ParseError& error) {
    refuse(app, error.what());
  }
  if (arguments.command == Command::print) refuse(app, "a command is required");
  return arguments;
}

}  // namespace mezzo::cli
