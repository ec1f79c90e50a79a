#pragma once

// The work that either device does for many tensors at once. cuda/step.h is the GPU's side.

#include <span>
#include <variant>

#include "kernels/convert.h"
#include "kernels/step/buffers.h"
#include "kernels/step/update.h"

namespace mezzo::kernels {

// Jobs of one kind. They run in any order, so none may write what another one reads.
using Jobs =
    std::variant<std::span<const Update>, std::span<const Unscaling>, std::span<const Accumulation>,
                 std::span<const Conversion>, std::span<const MasterCopy>, std::span<const Clip>,
                 std::span<const Backup>, std::span<const Rollback>>;

void run(const Jobs& jobs, const Threads& threads);

}  // namespace mezzo::kernels
