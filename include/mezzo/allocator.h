#pragma once

// From the first region or mezzo::Optimizer on, the memory of large CPU tensors is kept for reuse
// when they are freed. The cache is shared by the whole process.

namespace mezzo::allocator {

// Gives the memory that no tensor uses back to the system. The cache then fills again.
void release();

// The same, and turns the cache off for the rest of the process. Tensors stay valid.
void disable();

}  // namespace mezzo::allocator
