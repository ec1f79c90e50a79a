#pragma once

// Whether a product may run on PyTorch's own 16-bit kernel. That needs a native CPU, and a kernel
// that keeps its long sums in fp32, as oneDNN's do. Any other call takes the widened route.

namespace mezzo {

class Call;

// For an op whose kernel always sums in fp32.
bool multiplies_natively(const Call& call);

// For an op that mezzo's GEMM can run in place of PyTorch's, or that is made of such ops.
bool leaves_product_to_torch(const Call& call);

// For `scaled_dot_product_attention` and the flash kernel under it.
bool attends_natively(const Call& call);

// For `convolution` and `_convolution`.
bool convolves_natively(const Call& call);

// For lstm, gru and the plain RNNs.
bool recurs_natively(const Call& call);

}  // namespace mezzo
