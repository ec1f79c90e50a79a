#include "cli/terminal.h"

#include <cerrno>
#include <iostream>
#include <system_error>

#include "report/printable.h"

namespace mezzo::cli {

void print_result(std::string_view text) {
  std::cout << text << (text.empty() || text.ends_with('\n') ? "" : "\n") << std::flush;
  if (!std::cout) throw std::system_error(errno, std::generic_category(), "cannot write to stdout");
}

void print_warning(std::string_view message) {
  std::cerr << "warning: " + report::printable(message) + '\n';
}

void print_error(std::string_view message) {
  std::cerr << "error: " + report::printable(message) + '\n';
}

}  // namespace mezzo::cli
