#pragma once

#include <c10/core/DispatchKeySet.h>

#include <string>
#include <vector>

#include "mezzo/policy.h"

namespace mezzo {

// Puts mezzo's kernel on the autocast keys of every op that can be cast, and that does not have it
// yet. Outside a region that kernel hands over to whatever the op had there before.
void intercept_ops();

// Where a call goes on that came with `keys` to the autocast key `key`.
c10::DispatchKeySet keys_after(c10::DispatchKeySet keys, c10::DispatchKey key);

// What `policy` asks for that no op in the dispatcher has: probably misspelt names.
std::vector<std::string> find_dead_entries(const Policy& policy);

}  // namespace mezzo
