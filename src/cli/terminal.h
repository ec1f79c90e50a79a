#pragma once

// Results go to stdout, and everything else to stderr.

#include <string_view>

namespace mezzo::cli {

// Writes `text` as it is, and ends its last line. Throws std::system_error if it cannot.
void print_result(std::string_view text);

// Each is one line, whatever bytes `message` holds.
void print_warning(std::string_view message);
void print_error(std::string_view message);

}  // namespace mezzo::cli
