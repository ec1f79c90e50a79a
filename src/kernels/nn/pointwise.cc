#include "kernels/nn/pointwise.h"

#include <algorithm>
#include <cmath>

#include "kernels/spans.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/nn/pointwise.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/math-inl.h"
#include "kernels/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

constexpr size_t kBlockSize = 1024;
constexpr size_t kBlockColumns = 256;

struct Block {
  size_t row;
  size_t column;
  size_t rows;
  size_t columns;
  size_t width;  // `columns` in whole vectors, and the pitch of a slot.

  [[nodiscard]] size_t offset(const Plane& plane, size_t i) const {
    return ((row + i) * plane.row_stride) + (column * plane.column_stride);
  }
};

struct Result {
  const float* data = nullptr;
  size_t pitch = 0;
  bool is_uniform = false;
};

void load_truths(const Plane& plane, size_t offset, size_t count, float* to) {
  const auto* from = static_cast<const std::uint8_t*>(plane.data) + offset;
  for (size_t i = 0; i < count; ++i) to[i] = from[i * plane.column_stride] == 0 ? 0.0F : 1.0F;
}

Result load(const Plane& plane, const Block block, float* slot) {
  if (!plane.is_boolean && plane.dtype == Dtype::fp32 && plane.column_stride == 1 &&
      block.columns == block.width) {
    return {.data = static_cast<const float*>(plane.data) + block.offset(plane, 0),
            .pitch = plane.row_stride};
  }
  const size_t count = plane.column_stride == 0 ? 1 : block.columns;
  with_format(plane.dtype, [&, plane]<class Format>(Format) HWY_ATTR {
    for (size_t i = 0; i < (plane.row_stride == 0 ? 1 : block.rows); ++i) {
      float* to = slot + (i * block.width);
      // Stale lanes might hold subnormals, which are slow.
      hn::Store(hn::Zero(kF32), kF32, to + block.width - kLanes);
      if (plane.is_boolean) {
        load_truths(plane, block.offset(plane, i), count, to);
      } else {
        widen<Format>(plane.data, block.offset(plane, i), count == 1 ? 1 : plane.column_stride,
                      count, to);
      }
      if (count > 1) continue;
      const Floats repeated = splat(*to);
      for (size_t j = 0; j < block.width; j += kLanes) hn::Store(repeated, kF32, to + j);
    }
  });
  return {.data = slot,
          .pitch = plane.row_stride == 0 ? 0 : block.width,
          .is_uniform = plane.row_stride == 0 && plane.column_stride == 0};
}

// Two vectors at a time, which halves the shuffles.
HWY_INLINE void store_bf16(const float* from, size_t count, std::int16_t* to) {
  constexpr hn::Repartition<std::int16_t, FloatTag> kHalves;
  const auto top = [=](size_t i) HWY_ATTR {
    return hn::ShiftRight<16>(hn::BitCast(kI32, Bf16::add_half_step(hn::LoadU(kF32, from + i))));
  };
  size_t i = 0;
  for (; i + (2 * kLanes) <= count; i += 2 * kLanes) {
    hn::StoreU(hn::OrderedDemote2To(kHalves, top(i), top(i + kLanes)), kHalves, to + i);
  }
  for_each_vector(i, count, [=](auto at) HWY_ATTR { Bf16::store(Fp32::load(from, at), to, at); });
}

void store(const Result from, const Block block, const Plane& plane) {
  for (size_t i = 0; i < block.rows; ++i) {
    const float* row = from.data + (i * from.pitch);
    if (plane.is_boolean) {
      std::transform(row, row + block.columns,
                     static_cast<std::uint8_t*>(plane.data) + block.offset(plane, i),
                     [](float truth) { return truth == 0 ? 0 : 1; });
    } else if (plane.dtype == Dtype::bf16) {
      store_bf16(row, block.columns,
                 static_cast<std::int16_t*>(plane.data) + block.offset(plane, i));
    } else {
      narrow(row, block.columns, plane.dtype, plane.data, block.offset(plane, i));
    }
  }
}

using Operands = std::array<Result, 3>;

template <class Function>
HWY_NOINLINE void map(const Operands from, const Block block, float* to, const Function& function) {
  for (size_t i = 0; i < block.rows; ++i, to += block.width) {
    const float* a = from[0].data + (i * from[0].pitch);
    const float* b = from[1].data + (i * from[1].pitch);
    const float* c = from[2].data + (i * from[2].pitch);
    HWY_UNROLL(2)
    for (size_t j = 0; j < block.width; j += kLanes) {
      hn::Store(function(hn::LoadU(kF32, a + j), hn::LoadU(kF32, b + j), hn::LoadU(kF32, c + j)),
                kF32, to + j);
    }
  }
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a whole expression.
#define MEZZO_MAP(expression)                                            \
  map(from, block, to,                                                   \
      [](Floats a, [[maybe_unused]] Floats b, [[maybe_unused]] Floats c) \
          HWY_ATTR { return expression; })
// NOLINTEND(bugprone-macro-parentheses)

void raise(const Operands& from, const Block& block, float* to) {
  const float exponent = from[1].is_uniform ? *from[1].data : 0;
  if (exponent == 2 || exponent == 3) {
    exponent == 2 ? MEZZO_MAP(hn::Mul(a, a)) : MEZZO_MAP(hn::Mul(hn::Mul(a, a), a));
    return;
  }
  for (size_t i = 0; i < block.rows; ++i) {
    for (size_t j = 0; j < block.width; ++j) {
      to[(i * block.width) + j] =
          std::pow(from[0].data[(i * from[0].pitch) + j], from[1].data[(i * from[1].pitch) + j]);
    }
  }
}

void compute(Operation operation, const Operands& from, const Block& block, float* to) {
  switch (operation) {
    case Operation::round:
      MEZZO_MAP(Bf16::round(a));
      break;
    case Operation::add:
      MEZZO_MAP(hn::Add(a, b));
      break;
    case Operation::subtract:
      MEZZO_MAP(hn::Sub(a, b));
      break;
    case Operation::multiply:
      MEZZO_MAP(hn::Mul(a, b));
      break;
    case Operation::divide:
      MEZZO_MAP(hn::Div(a, b));
      break;
    case Operation::max:
      MEZZO_MAP(hn::IfThenElse(hn::Lt(a, b), b, a));
      break;
    case Operation::min:
      MEZZO_MAP(hn::IfThenElse(hn::Gt(a, b), b, a));
      break;
    case Operation::leaky_relu:
      MEZZO_MAP(hn::IfThenElse(hn::Lt(a, splat(0)), hn::Mul(a, b), a));
      break;
    case Operation::select:
      MEZZO_MAP(hn::IfThenElse(hn::Eq(a, splat(0)), c, b));
      break;
    case Operation::is_nan:
      MEZZO_MAP(hn::IfThenElseZero(hn::IsNaN(a), splat(1)));
      break;
    case Operation::square_root:
      MEZZO_MAP(hn::Sqrt(a));
      break;
    case Operation::erf:
      MEZZO_MAP(erf(a));
      break;
    case Operation::sigmoid:
      MEZZO_MAP(sigmoid(a));
      break;
    case Operation::tanh:
      MEZZO_MAP(tanh(a));
      break;
    default:
      raise(from, block, to);
  }
}

#undef MEZZO_MAP

void evaluate_blocks(std::span<const Formula::Instruction> instructions, size_t slots,
                     std::span<const Plane> planes, size_t rows, size_t columns) {
  Scratch scratch;
  float* memory = scratch.floats(slots * kBlockSize);
  thread_local std::vector<Result> kept;
  kept.resize(std::max(kept.size(), instructions.size()));
  const std::span results(kept);
  const size_t step =
      divide_up(divide_up(columns, divide_up(columns, kBlockColumns)), kLanes) * kLanes;
  for (Block block = {}; block.row < rows; block.row += block.rows) {
    block.rows = std::min(kBlockSize / step, rows - block.row);
    for (block.column = 0; block.column < columns; block.column += step) {
      block.columns = std::min(step, columns - block.column);
      block.width = divide_up(block.columns, kLanes) * kLanes;
      for (size_t i = 0; i < instructions.size(); ++i) {
        const auto& [operation, operands, plane, slot] = instructions[i];
        float* to = memory + (slot * kBlockSize);
        if (operation == Operation::load) {
          results[i] = load(planes[plane], block, to);
        } else if (operation == Operation::store) {
          store(results[operands[0]], block, planes[plane]);
        } else {
          compute(operation, {results[operands[0]], results[operands[1]], results[operands[2]]},
                  block, to);
          results[i] = {.data = to, .pitch = block.width};
        }
      }
    }
  }
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(evaluate_blocks);

size_t Formula::load(size_t plane) {
  const size_t own = instructions_.size();
  instructions_.push_back({.operands = {own, own, own}, .plane = plane});
  return own;
}

size_t Formula::apply(Operation operation, std::span<const size_t> operands) {
  Instruction& instruction = instructions_.emplace_back(Instruction{.operation = operation});
  instruction.operands.fill(operands.front());
  std::ranges::copy(operands, instruction.operands.begin());
  return instructions_.size() - 1;
}

void Formula::store(size_t result, size_t plane) {
  apply(Operation::store, {&result, 1});
  instructions_.back().plane = plane;
}

void Formula::finish() {
  std::vector<size_t> last_use(instructions_.size());
  for (size_t i = 0; i < instructions_.size(); ++i) {
    last_use[i] = i;
    for (const size_t operand : instructions_[i].operands) last_use[operand] = i;
  }
  // A result never takes an operand's slot, where one row may stand for all.
  std::vector<size_t> busy_until;
  for (size_t i = 0; i < instructions_.size(); ++i) {
    const auto free = std::ranges::find_if(busy_until, [i](size_t last) { return last < i; });
    instructions_[i].slot = free - busy_until.begin();
    (free == busy_until.end() ? busy_until.emplace_back() : *free) = last_use[i];
  }
  slots_ = busy_until.size();
}

void Formula::evaluate(std::span<const Plane> planes, size_t rows, size_t columns) const {
  if (columns == 0) return;
  HWY_DYNAMIC_DISPATCH(evaluate_blocks)(instructions_, slots_, planes, rows, columns);
}

}  // namespace mezzo::kernels
#endif
