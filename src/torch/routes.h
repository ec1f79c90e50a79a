#pragma once

// Ways to run a call whose data has 16 bits. Each returns results in the type of its first
// floating argument. See Note [The widened route].

namespace mezzo {

class Call;

// Any op, composed of others that have routes.
void run_in_parts(Call& call);

// Any op, in fp32 between ordinary casts. Saves fp32 tensors, but works under every transform.
void run_between_casts(Call& call);

// Any op without side effects, in fp32. Saves only its inputs, and runs again in backward.
void run_recomputed(Call& call);

void run_product_widened(Call& call);  // mm, bmm, addmm and baddbmm
void run_convolution_widened(Call& call);
void run_flash_attention_widened(Call& call);
void run_math_attention_widened(Call& call);

// These differ from the op's own kernel only in backward, where they sum in fp32.
void run_layer_norm(Call& call);
void run_embedding(Call& call);
void run_index(Call& call);
void run_lookup(Call& call);  // Any other op that picks elements of its first argument.

// Any op that adds into its first argument, in place or not. Sums in fp32.
void run_accumulation(Call& call);

}  // namespace mezzo
