#pragma once

#include <cstddef>

#include "mezzo/allocator.h"

namespace mezzo::allocator {

// Puts the cache in front of PyTorch's CPU allocator and turns it on, unless it is disabled, memory
// is limited or the program has an allocator of its own. See Note [The cache of memory].
void install();

// Returns what malloc holds free, which large tensors will not ask for again.
void trim_heap();

// By the tensors that lie in the cache.
std::size_t bytes_in_use();

}  // namespace mezzo::allocator
