#pragma once

#include <c10/core/DispatchKeySet.h>

#include <string>
#include <vector>

#include "mezzo/policy.h"

namespace mezzo {

// Note [The region's own key]
// Tensors carry the autocast keys of their devices. So those miss the ops that take no tensor, and
// `torch.autocast(enabled=False)` turns them off. A region therefore also adds a key to each call
// on its thread. It borrows the autocast key of a device that is no longer made, so whatever turns
// all of autocast off, as a compiled graph does, turns this one off too.
inline constexpr c10::DispatchKey kRegionKey = c10::DispatchKey::AutocastIPU;

// Puts mezzo's kernel on the autocast keys of every op that can be cast, and that does not have it
// yet. Outside a region that kernel hands over to whatever the op had there before.
void intercept_ops();

// Where a call goes on that came with `keys` to the autocast key `key`.
c10::DispatchKeySet keys_after(c10::DispatchKeySet keys, c10::DispatchKey key);

// What `policy` asks for that no op in the dispatcher has: probably misspelt names.
std::vector<std::string> find_dead_entries(const Policy& policy);

}  // namespace mezzo
