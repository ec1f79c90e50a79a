#include <csignal>
#include <exception>
#include <filesystem>
#include <format>
#include <new>
#include <string>
#include <string_view>

#include "cli/arguments.h"
#include "cli/commands.h"
#include "cli/terminal.h"

namespace mezzo::cli {
namespace {

// Turns "filesystem error: cannot read: Is a directory [x]" into "cannot read x: Is a directory".
std::string describe(const std::filesystem::filesystem_error& error) {
  std::string_view action = error.what();
  constexpr std::string_view kPrefix = "filesystem error: ";
  if (action.starts_with(kPrefix)) action.remove_prefix(kPrefix.size());
  const std::string cause = ": " + error.code().message();
  const size_t end = action.find(cause);
  if (end == std::string_view::npos || error.path1().empty()) return std::string(action);
  return std::format("{} {}{}{}{}", action.substr(0, end), error.path1().string(),
                     error.path2().empty() ? "" : " to ", error.path2().string(), cause);
}

ExitStatus run_and_report_errors(int argc, const char* const* argv) {
  try {
    return run(parse_arguments(argc, argv));
  } catch (const std::filesystem::filesystem_error& error) {
    print_error(describe(error));
  } catch (const std::bad_alloc&) {
    print_error("out of memory");
  } catch (const std::exception& error) {
    print_error(error.what());
  } catch (...) {
    print_error("a library failed without saying why");
  }
  return ExitStatus::bad_input;
}

}  // namespace
}  // namespace mezzo::cli

int main(int argc, char** argv) {
  // A write then fails with an error, which can be reported and cleaned up after.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  return static_cast<int>(mezzo::cli::run_and_report_errors(argc, argv));
}
