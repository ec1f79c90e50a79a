#pragma once

#include <cstdint>

namespace mezzo {

// How an optimizer's moments are stored, from the widest type to the narrowest. The last two are
// rounded at random, and int8 has an fp32 scale for each 128 elements.
enum class StateDtype : std::uint8_t { fp32, bf16, int8 };

}  // namespace mezzo
