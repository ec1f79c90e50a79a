#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "mezzo/policy.h"

namespace mezzo {

// The type in which a policy stores a parameter: fp32 if the op that reads it computes in fp32,
// and `dtype` otherwise. That op is judged by `classes`, the names of the owning module's class
// and its bases. `path` is the parameter's own, such as "encoder.norm.weight".
Dtype weight_type(const Policy& policy, Dtype dtype, std::span<const std::string> classes,
                  std::string_view path, std::int64_t dimensions);

// Whether a parameter that is frozen serves as a buffer would, and so keeps its type. Such are the
// frequencies of Fourier features and of rotary embeddings: vectors that are no layer's gain or
// bias.
bool is_constant(std::span<const std::string> classes, std::string_view path,
                 std::span<const std::int64_t> shape);

}  // namespace mezzo
