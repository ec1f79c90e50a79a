#pragma once

// The command line as it was typed.

#include <cstdint>
#include <string>
#include <vector>

namespace mezzo::cli {

enum class Command : std::uint8_t {
  print,  // --help or --version.
  convert,
  verify,
  restore,
  bench,
  policy_show,
  policy_check,
  policy_explain,
};

// What was not given is empty.
struct Arguments {
  Command command = Command::print;
  std::string text;  // To print.
  std::string input;
  std::string output;
  std::string converted;
  std::string dtype;
  std::string policy;
  std::string target;
  std::string data;
  std::string tolerance;
  std::string provider;
  std::string time_limit;
  std::string save_policy;
  std::string report;
  std::string onnxruntime;
  std::string threads;
  std::string seconds;
  std::string op;
  std::string scope;
  std::vector<std::string> low_io;
  std::vector<std::string> metrics;
  std::vector<std::string> shapes;
  std::vector<std::string> values;
};

// Throws InputError for bad usage.
Arguments parse_arguments(int argc, const char* const* argv);

}  // namespace mezzo::cli
