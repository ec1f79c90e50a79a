// The result is cut into blocks, one task each. For each slice of the depth, a task
//   1. takes its rows of `left`, or a copy of them, which then stay in the L2 cache;
//   2. packs one panel of `right` at a time;
//   3. multiplies the rows by it, and after the last slice scales, rounds and writes the sums.

#include "kernels/gemm/native.h"

#include <algorithm>
#include <array>

#include "kernels/gemm/blocks.h"
#include "kernels/gemm/tile.h"
#include "kernels/instructions.h"
#include "kernels/nn/pointwise.h"

namespace mezzo::kernels {
namespace {

using std::size_t;
using Kind = Term::Kind;

constexpr size_t kBlockRows = 576;
constexpr size_t kBlockColumns = 768;
constexpr size_t kSlice = 768;

Storage storage_of(Dtype dtype) { return dtype == Dtype::bf16 ? Storage::bf16 : Storage::fp32; }

Plane plane_of(const Matrices& matrices) {
  return {.storage = storage_of(matrices.dtype),
          .row_stride = matrices.row_stride,
          .column_stride = matrices.column_stride};
}

void* element(const Matrices& matrices, size_t matrix, size_t row, size_t column) {
  return const_cast<void*>(matrices.advanced(matrices.offset(matrix, row, column)).data);
}

Matrices result_of(const Gemm& gemm) {
  return {.data = gemm.result.data,
          .dtype = gemm.result.dtype,
          .batch_stride = gemm.rows * gemm.columns,
          .row_stride = gemm.columns,
          .column_stride = 1};
}

// Of the sums, the addend and the result.
Formula epilogue_of(const Gemm& gemm) {
  std::vector<Term> terms = {{.kind = Kind::load},
                             {.kind = Kind::load, .plane = 1},
                             {.kind = Kind::number, .number = gemm.alpha},
                             {.kind = Kind::number, .number = gemm.beta}};
  const auto apply = [&](Operation operation, std::uint8_t a, std::uint8_t b) {
    terms.push_back({.operation = operation, .operands = {a, b, a}});
    return static_cast<std::uint8_t>(terms.size() - 1);
  };
  std::uint8_t last = gemm.alpha == 1 ? 0 : apply(Operation::multiply, 0, 2);
  if (gemm.addend.data != nullptr)
    last = apply(Operation::add, last, gemm.beta == 1 ? 1 : apply(Operation::multiply, 1, 3));
  terms.push_back({.kind = Kind::store, .operands = {last, last, last}, .plane = 2});
  return {terms, std::array{Plane{.row_stride = kPanelColumns, .column_stride = 1},
                            plane_of(gemm.addend), plane_of(result_of(gemm))}};
}

class Blocks {
 public:
  explicit Blocks(const Gemm& gemm)
      : gemm_(gemm),
        slices_(divide_up(gemm.depth, kSlice)),
        slice_(round_up(divide_up(gemm.depth, slices_), 32)),
        is_turned_(gemm.left.row_stride == 1 && gemm.left.column_stride != 1),
        // A power of two between rows would put them all in the same cache sets.
        pitch_(slice_ | 32),
        copy_(
            std::array<Term, 2>{{{.kind = Kind::load}, {.kind = Kind::store, .plane = 1}}},
            std::array{plane_of(gemm.left),
                       Plane{.storage = Storage::bf16, .row_stride = pitch_, .column_stride = 1}}),
        epilogue_(epilogue_of(gemm)) {}

  void multiply(const Area& block) const {
    const size_t left_size = round_up(block.rows, kPanelColumns) * pitch_;
    const size_t panel_size = packed_size(slice_, kPanelColumns);
    const size_t sums_size = slices_ > 1 ? block.rows * round_up(block.columns, kPanelColumns)
                                         : 2 * tile_rows() * kPanelColumns;
    Scratch scratch;
    float* sums = scratch.floats(sums_size + ((left_size + panel_size) / 2));
    auto* left = reinterpret_cast<std::uint16_t*>(sums + sums_size);
    std::uint16_t* panel = left + left_size;
    std::array<size_t, kBlockRows> rows;
    const size_t run = 0;
    for (size_t k = 0; k < gemm_.depth; k += slice_) {
      const size_t depth = std::min(slice_, gemm_.depth - k);
      Tile tile = {.rows = std::span(rows).first(block.rows),
                   .runs = {&run, 1},
                   .run_length = round_up(depth, 2),
                   .right = panel,
                   .pitch = kPanelColumns,
                   .accumulates = k > 0};
      take_left(block, k, depth, left, rows.data(), tile);
      for (size_t first = 0; first < block.columns; first += kPanelColumns) {
        tile.columns = std::min(kPanelColumns, block.columns - first);
        tile.sums = sums + (slices_ > 1 ? first * block.rows : 0);
        const size_t column = block.column + first;
        if (gemm_.packed_right == nullptr) {
          pack(gemm_.right.advanced(gemm_.right.offset(block.matrix, k, column)), depth,
               tile.columns, panel);
        } else {
          tile.right = gemm_.packed_right + panel_offset(gemm_.depth, column) +
                       (k * panel_width(tile.columns));
        }
        multiply_panel(tile, block, column, k + depth == gemm_.depth);
      }
    }
  }

 private:
  // Rows that lie side by side are packed as panels are, which needs no transposing.
  void take_left(const Area& block, size_t k, size_t depth, std::uint16_t* to, size_t* rows,
                 Tile& tile) const {
    const Matrices from = gemm_.left.advanced(gemm_.left.offset(block.matrix, block.row, k));
    // Rows that lie whole pages apart would share too few cache sets.
    if (from.dtype == Dtype::bf16 && from.column_stride == 1 && depth % 2 == 0 &&
        from.row_stride % 2048 != 0) {
      for (size_t i = 0; i < block.rows; ++i) rows[i] = i * from.row_stride;
      tile.left = static_cast<const std::uint16_t*>(from.data);
      return;
    }
    tile.left = to;
    if (is_turned_) {
      pack(from.transposed(), depth, block.rows, to, kPanelColumns);
      for (size_t i = 0; i < block.rows; ++i)
        rows[i] = panel_offset(depth, i - (i % kPanelColumns)) + (2 * (i % kPanelColumns));
      tile.pair_stride = 2 * kPanelColumns;
      return;
    }
    for (size_t i = 0; i < block.rows; ++i) {
      rows[i] = i * pitch_;
      to[rows[i] + round_up(depth, 2) - 1] = 0;
    }
    copy_.evaluate(std::array<void*, 2>{const_cast<void*>(from.data), to}, block.rows, depth);
  }

  // The epilogue would wait for each line. A small result is in a cache already.
  void fetch_results(size_t matrix, size_t row, size_t rows, size_t column) const {
    if (gemm_.rows * gemm_.columns <= size_t{1} << 16) return;
    const size_t size = size_of(gemm_.result.dtype);
    const auto* line =
        static_cast<const std::byte*>(element(result_of(gemm_), matrix, row, column));
    for (size_t i = 0; i < rows; ++i, line += gemm_.columns * size) {
      for (size_t j = 0; j <= kPanelColumns * size; j += 64) __builtin_prefetch(line + j, 1, 2);
    }
  }

  void multiply_panel(Tile tile, const Area& block, size_t column, bool is_last) const {
    const std::span<const size_t> rows = tile.rows;
    const size_t height = 2 * tile_rows();
    for (size_t row = 0; row < rows.size(); row += height) {
      tile.rows = rows.subspan(row, std::min(height, rows.size() - row));
      if (is_last) fetch_results(block.matrix, block.row + row, tile.rows.size(), column);
      kernels::multiply(tile);
      if (is_last) {
        void* addend = gemm_.addend.data == nullptr
                           ? nullptr
                           : element(gemm_.addend, block.matrix, block.row + row, column);
        epilogue_.evaluate(
            std::array<void*, 3>{tile.sums, addend,
                                 element(result_of(gemm_), block.matrix, block.row + row, column)},
            tile.rows.size(), tile.columns);
      }
      if (slices_ > 1) tile.sums += height * kPanelColumns;
    }
  }

  const Gemm& gemm_;
  size_t slices_;
  size_t slice_;
  bool is_turned_;
  size_t pitch_;
  Formula copy_;
  Formula epilogue_;
};

}  // namespace

bool suits_tiles(const Gemm& gemm) {
  const auto fits = [&](const Matrices& operand) {
    return operand.dtype == Dtype::bf16 || (gemm.rounds && operand.dtype == Dtype::fp32);
  };
  return bf16_instructions() != Bf16Instructions::none && fits(gemm.left) && fits(gemm.right) &&
         gemm.depth > 0 && gemm.addend.dtype != Dtype::fp16 && gemm.result.dtype != Dtype::fp16;
}

const std::uint16_t* packed_for_reuse(const Gemm& gemm, Scratch& memory, const Threads& threads) {
  if (!suits_tiles(gemm)) return nullptr;
  auto* packed =
      reinterpret_cast<std::uint16_t*>(memory.floats(packed_size(gemm.depth, gemm.columns) / 2));
  for_each_task(threads, divide_up(gemm.columns, kPanelColumns), [&](size_t panel) {
    const size_t column = panel * kPanelColumns;
    pack(gemm.right.advanced(gemm.right.offset(0, 0, column)), gemm.depth,
         std::min(kPanelColumns, gemm.columns - column), packed + panel_offset(gemm.depth, column));
  });
  return packed;
}

void multiply_in_tiles(const Gemm& gemm, const Threads& threads) {
  const Blocks blocks(gemm);
  for_each_block(
      gemm, threads,
      {.rows = kBlockRows, .columns = kBlockColumns, .tile_rows = 8, .tile_columns = kPanelColumns},
      [&](const Area& block) { blocks.multiply(block); });
}

}  // namespace mezzo::kernels
