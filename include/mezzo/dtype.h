#pragma once

#include <cstdint>

namespace mezzo {

enum class Dtype : std::uint8_t { fp32, fp16, bf16 };

}  // namespace mezzo
