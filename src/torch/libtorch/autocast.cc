#include "mezzo/torch.h"
#include "torch/cast/region.h"

namespace mezzo {

Autocast::Autocast(const ThreadState& outer) : outer_(std::make_unique<ThreadState>(outer)) {}

Autocast::Autocast(Dtype dtype, const Policy& policy, const std::string& scope)
    : Autocast(enter_region(dtype, policy, scope)) {}

Autocast::~Autocast() { outer_->restore(); }

Fp32::Fp32() : region_(enter_fp32()) {}

}  // namespace mezzo
