#pragma once

#include <cstdint>

#include "cli/arguments.h"

namespace mezzo::cli {

enum class ExitStatus : std::uint8_t { done = 0, tolerance_not_met = 1, bad_input = 2 };

// Reports bad input by throwing.
ExitStatus run(const Arguments& arguments);

}  // namespace mezzo::cli
