#pragma once

// Ops with a CPU kernel of mezzo's own, which reads and writes 16 bits, computes in fp32 registers
// and saves no fp32 copy. Each ends the call and returns true, or leaves it untouched: then it is a
// rare case, or a mistake for PyTorch to report.
//
// Note [Backward by formula]
// A kernel leaves no graph and reads only plain memory. For a second derivative, batched gradients
// or a dispatch mode, backward differentiates the op's formula in fp32 instead.

namespace mezzo {

class Call;

bool fuse_cross_entropy(Call& call);
bool fuse_layer_norm(Call& call);
bool fuse_rms_norm(Call& call);
bool fuse_batch_norm(Call& call);
bool fuse_dropout(Call& call);
bool fuse_max_pool(Call& call);
bool fuse_gelu(Call& call);
bool fuse_silu(Call& call);

// These take their arguments after the cast.
bool fuse_linear(Call& call);
bool fuse_attention(Call& call);
bool fuse_recurrence(Call& call);  // lstm and gru

}  // namespace mezzo
