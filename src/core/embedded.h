#pragma once

// The files in policies/, compiled in.

#include <string_view>

namespace mezzo {

std::string_view default_policy_toml();
std::string_view op_table_toml();

}  // namespace mezzo
