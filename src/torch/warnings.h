#pragma once

#include <string>

namespace mezzo {

// Through torch's warning handler, unless a sink was set.
void warn(const std::string& message);

// For Python: calls through `torch.ops` have no handler, so there a warning could not be filtered.
void set_warning_sink(void (*sink)(const std::string& message));

}  // namespace mezzo
