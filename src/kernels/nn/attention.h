#pragma once

#include <cstddef>

#include "kernels/nn/dropout.h"
#include "kernels/spans.h"

namespace mezzo::kernels {

// One matrix for each head of each sample. Strides count elements; a zero stride repeats.
template <class Pointer>
struct StridedHeads {
  Pointer data = nullptr;
  Dtype dtype = Dtype::fp32;
  std::size_t batch_stride = 0;
  std::size_t head_stride = 0;
  std::size_t row_stride = 0;
  std::size_t column_stride = 1;

  [[nodiscard]] std::size_t offset(std::size_t sample, std::size_t head, std::size_t row) const {
    return (sample * batch_stride) + (head * head_stride) + (row * row_stride);
  }
};

using Heads = StridedHeads<const void*>;
using WrittenHeads = StridedHeads<void*>;  // Their rows must be contiguous.

// dropout(softmax(scale * query x key^T + mask)) x value. A row that is masked whole gives zeros.
struct Attention {
  std::size_t batch = 1;
  std::size_t heads = 1;
  std::size_t key_heads = 1;  // Divides `heads`.
  std::size_t queries = 0;
  std::size_t keys = 0;
  std::size_t width = 0;
  Heads query;
  Heads key;
  Heads value;
  Heads mask;                    // queries x keys; may have no data.
  bool mask_is_boolean = false;  // One byte each, true to attend, whatever its `dtype` says.
  bool causal = false;           // Query i sees the keys up to i.
  float scale = 1;
  Dropout dropout;  // As on the dense array of all the probabilities.
};

// Works on a few queries at a time, in fp32, so the scores never leave the cache.
void attend(const Attention& attention, const WrittenHeads& output, const Threads& threads);

struct AttentionGradients {
  WrittenHeads query;
  WrittenHeads key;
  WrittenHeads value;
  WrittenHeads mask;  // For every sample and head; may have no data. Not with `causal`.
};

// Computes the probabilities again, so it needs nothing from `attend`.
void attend_backward(const Attention& attention, const Heads& gradient,
                     const AttentionGradients& results, const Threads& threads);

}  // namespace mezzo::kernels
