#include "kernels/nn/attention.h"

#include <algorithm>

#include "kernels/gemm/gemm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/nn/attention.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/nn/dropout-inl.h"
#include "kernels/nn/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

// Some queries of one head, and the keys that they see.
struct Block {
  Block(const Attention& a, size_t sample, size_t head, size_t row, size_t most_rows)
      : sample(sample),
        head(head),
        key_head(head / (a.heads / a.key_heads)),
        row(row),
        rows(std::min(most_rows, a.queries - row)),
        keys(a.causal ? std::min(a.keys, row + rows) : a.keys) {}

  // Where its row `i` starts in the array of all the probabilities.
  [[nodiscard]] size_t index(const Attention& a, size_t i) const {
    return ((((sample * a.heads) + head) * a.queries) + row + i) * a.keys;
  }

  size_t sample;
  size_t head;
  size_t key_head;
  size_t row;
  size_t rows;
  size_t keys;
};

// With bf16 instructions the probabilities are rounded for their products, as on a GPU.
bool rounds(const Attention& a) { return a.query.dtype == Dtype::bf16; }

Matrices matrix_of(const Heads& heads, size_t sample, size_t head, size_t row) {
  const Matrices first = {.data = heads.data,
                          .dtype = heads.dtype,
                          .row_stride = heads.row_stride,
                          .column_stride = heads.column_stride};
  return first.advanced(heads.offset(sample, head, row));
}

void write_rows(const float* from, size_t rows, size_t width, const WrittenHeads& to,
                size_t offset) {
  for (size_t i = 0; i < rows; ++i) {
    narrow(from + (i * width), width, to.dtype, to.data, offset + (i * to.row_stride));
  }
}

// The product of the block's rows of `left` with each of its rows of `right`.
void score(const Attention& a, const Block& block, const Heads& left, const Heads& right,
           float scale, float* scores) {
  multiply({.rows = block.rows,
            .columns = block.keys,
            .depth = a.width,
            .left = matrix_of(left, block.sample, block.head, block.row),
            .right = matrix_of(right, block.sample, block.key_head, 0).transposed(),
            .alpha = scale,
            .result = {.data = scores},
            .rounds = rounds(a)},
           {});
}

// Writes, for each query, the sum of the rows of `right` under its `weights`.
void mix(const Attention& a, const Block& block, const float* weights, const Heads& right,
         float scale, const WrittenHeads& to) {
  Scratch scratch;
  const Span sums = {.data = scratch.floats(block.rows * a.width)};
  multiply({.rows = block.rows,
            .columns = a.width,
            .depth = block.keys,
            .left = dense_matrix(weights, block.keys),
            .right = matrix_of(right, block.sample, block.key_head, 0),
            .alpha = scale,
            .result = sums,
            .rounds = rounds(a)},
           {});
  write_rows(static_cast<const float*>(sums.data), block.rows, a.width, to,
             to.offset(block.sample, block.head, block.row));
}

// Adds, for each key, the sum of the block's rows of `right` under its `weights`.
void mix_transposed(const Attention& a, const Block& block, const float* weights,
                    const Heads& right, float scale, float* sums) {
  multiply({.rows = block.keys,
            .columns = a.width,
            .depth = block.rows,
            .left = dense_matrix(weights, block.keys).transposed(),
            .right = matrix_of(right, block.sample, block.head, block.row),
            .addend = dense_matrix(sums, a.width),
            .alpha = scale,
            .result = {.data = sums},
            .rounds = rounds(a)},
           {});
}

void add_mask(const Attention& a, size_t offset, size_t count, float* scores) {
  const size_t stride = a.mask.column_stride;
  if (a.mask_is_boolean) {
    const auto* allowed = static_cast<const std::uint8_t*>(a.mask.data) + offset;
    for (size_t i = 0; i < count; ++i) {
      scores[i] = allowed[i * stride] == 0 ? kMinusInfinity : scores[i];
    }
    return;
  }
  Scratch scratch;
  float* mask = scratch.floats(count);
  widen(a.mask.dtype, a.mask.data, offset, stride, count, mask);
  for (size_t i = 0; i < count; ++i) scores[i] += mask[i];
}

void find_probabilities(const Attention& a, const Block& block, float* rows) {
  score(a, block, a.query, a.key, a.scale, rows);
  for (size_t i = 0; i < block.rows; ++i, rows += block.keys) {
    const size_t seen = a.causal ? std::min(block.keys, block.row + i + 1) : block.keys;
    if (a.mask.data != nullptr) {
      add_mask(a, a.mask.offset(block.sample, block.head, block.row + i), seen, rows);
    }
    softmax(rows, seen, 0);
    std::fill(rows + seen, rows + block.keys, 0.0F);
  }
}

void drop_block(const Attention& a, const Block& block, float* rows) {
  if (a.dropout.probability == 0) return;
  const DropoutFactors factors(a.dropout);
  for (size_t i = 0; i < block.rows; ++i, rows += block.keys) {
    const size_t first = block.index(a, i);
    for_each_vector(0, block.keys, [=](auto at) HWY_ATTR {
      Fp32::store(hn::Mul(Fp32::load(rows, at), factors.from(first + at.index)), rows, at);
    });
  }
}

// Turns the gradient of a row of probabilities into that of its scores.
void softmax_backward(const float* probabilities, size_t count, float* slopes) {
  const Floats mean = splat(sum_over(count, [=](auto at) HWY_ATTR {
    return hn::Mul(Fp32::load(probabilities, at), Fp32::load(slopes, at));
  }));
  for_each_vector(0, count, [=](auto at) HWY_ATTR {
    const Floats factor = Fp32::load(probabilities, at);
    Fp32::store(hn::Mul(hn::Sub(Fp32::load(slopes, at), mean), factor), slopes, at);
  });
}

void attend_block(const Attention& a, size_t sample, size_t head, size_t row, size_t rows,
                  const WrittenHeads& output) {
  const Block block(a, sample, head, row, rows);
  Scratch scratch;
  float* probabilities = scratch.floats(block.rows * block.keys);
  find_probabilities(a, block, probabilities);
  drop_block(a, block, probabilities);
  mix(a, block, probabilities, a.value, 1, output);
}

// All the queries that share one head of keys, since they add to its gradient.
void differentiate_head(const Attention& a, size_t sample, size_t key_head, size_t rows,
                        const Heads& gradient, const AttentionGradients& results) {
  Scratch scratch;
  float* key_sums = scratch.floats(2 * a.keys * (a.width + rows));
  float* value_sums = key_sums + (a.keys * a.width);
  float* probabilities = value_sums + (a.keys * a.width);
  float* slopes = probabilities + (a.keys * rows);
  std::fill(key_sums, probabilities, 0.0F);
  const size_t group = a.heads / a.key_heads;
  for (size_t head = key_head * group; head < (key_head + 1) * group; ++head) {
    for (size_t row = 0; row < a.queries; row += rows) {
      const Block block(a, sample, head, row, rows);
      find_probabilities(a, block, probabilities);
      score(a, block, gradient, a.value, 1, slopes);
      drop_block(a, block, slopes);
      for (size_t i = 0; i < block.rows * block.keys; i += block.keys) {
        softmax_backward(probabilities + i, block.keys, slopes + i);
      }
      if (results.mask.data != nullptr) {
        write_rows(slopes, block.rows, a.keys, results.mask,
                   results.mask.offset(sample, head, row));
      }
      mix(a, block, slopes, a.key, a.scale, results.query);
      mix_transposed(a, block, slopes, a.query, a.scale, key_sums);
      drop_block(a, block, probabilities);
      mix_transposed(a, block, probabilities, gradient, 1, value_sums);
    }
  }
  write_rows(key_sums, a.keys, a.width, results.key, results.key.offset(sample, key_head, 0));
  write_rows(value_sums, a.keys, a.width, results.value, results.value.offset(sample, key_head, 0));
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {
namespace {

HWY_EXPORT(attend_block);
HWY_EXPORT(differentiate_head);

// Each block widens the keys again, but small ones skip more of what is causally hidden.
size_t rows_per_block(const Attention& a) {
  const size_t most = a.causal && a.queries <= 512 ? 66 : 132;
  return divide_up(a.queries, divide_up(a.queries, most));
}

}  // namespace

void attend(const Attention& attention, const WrittenHeads& output, const Threads& threads) {
  const Attention& a = attention;
  const size_t rows = rows_per_block(a);
  const size_t blocks = divide_up(a.queries, rows);
  // The last blocks first: causal ones take longest.
  for_each_task(threads, a.batch * a.heads * blocks, [&](size_t task) {
    const size_t head = task / blocks;
    HWY_DYNAMIC_DISPATCH(attend_block)(a, head / a.heads, head % a.heads,
                                       (blocks - 1 - (task % blocks)) * rows, rows, output);
  });
}

void attend_backward(const Attention& attention, const Heads& gradient,
                     const AttentionGradients& results, const Threads& threads) {
  const Attention& a = attention;
  for_each_task(threads, a.batch * a.key_heads, [&](size_t task) {
    HWY_DYNAMIC_DISPATCH(differentiate_head)(a, task / a.key_heads, task % a.key_heads,
                                             rows_per_block(a), gradient, results);
  });
}

}  // namespace mezzo::kernels
#endif
