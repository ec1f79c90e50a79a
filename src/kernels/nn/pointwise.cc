// Runs a formula's instructions. See Note [A machine with one register].

#include "kernels/nn/pointwise.h"

#include <algorithm>
#include <cmath>

#include "kernels/instructions.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/nn/pointwise.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {
namespace {

using Does = Instruction::Does;
using From = Instruction::From;

constexpr size_t kVectors = kLanes >= 16 || HWY_ARCH_ARM_A64 ? 8 : 4;
constexpr size_t kStrip = kVectors * kLanes;

struct Strip {
  std::array<Floats, kVectors> vectors;
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a statement.
#define MEZZO_EACH(statement) HWY_UNROLL(8) for (size_t i = 0; i < kVectors; ++i) statement
// NOLINTEND(bugprone-macro-parentheses)

struct Machine {
  std::span<const Instruction> code;
  const Plane* planes;
  void* const* data;
  bool has_bf16_instructions;
  // Two more than a formula can name, for operands on their way through memory.
  alignas(64) std::array<std::array<float, kStrip>, kMostTerms + 2> slots;
};

// Where a strip lies. Its vectors follow each other along a row, or else down a column.
struct Place {
  size_t row;
  size_t column;
  bool goes_down;
  size_t last;   // Later vectors repeat this one.
  size_t lanes;  // In each.

  [[nodiscard]] size_t offset(const Plane& plane) const {
    return (row * plane.row_stride) + (column * plane.column_stride);
  }
  [[nodiscard]] size_t step(const Plane& plane) const {
    return goes_down ? plane.row_stride : kLanes * plane.column_stride;
  }
};

// For planes that no vector instruction reads or writes.
HWY_NOINLINE void gather(const Plane& plane, const void* data, const Place& place, float* to) {
  std::fill_n(to, kStrip, 0);
  const auto each = [&]<class T>(const T* from, const auto& widened) {
    for (size_t i = 0; i <= place.last; ++i) {
      const T* first = from + place.offset(plane) + (i * place.step(plane));
      for (size_t j = 0; j < place.lanes; ++j)
        to[(i * kLanes) + j] = widened(first[j * plane.column_stride]);
    }
  };
  if (plane.cell == Cell::fp32) {
    each(static_cast<const float*>(data), std::identity());
  } else if (plane.cell == Cell::bf16) {
    each(static_cast<const hwy::bfloat16_t*>(data), hwy::F32FromBF16);
  } else {
    each(static_cast<const std::uint8_t*>(data),
         [](std::uint8_t x) { return x == 0 ? 0.0F : 1.0F; });
  }
  for (size_t i = place.last + 1; i < kVectors; ++i)
    std::copy_n(to + (place.last * kLanes), kLanes, to + (i * kLanes));
}

HWY_NOINLINE void scatter_truths(const float* from, const Plane& plane, void* data,
                                 const Place& place) {
  for (size_t i = 0; i <= place.last; ++i) {
    auto* to = static_cast<std::uint8_t*>(data) + place.offset(plane) + (i * place.step(plane));
    for (size_t j = 0; j < place.lanes; ++j) to[j] = from[(i * kLanes) + j] == 0 ? 0 : 1;
  }
}

HWY_INLINE Floats truth(hn::Mask<FloatTag> mask) { return hn::IfThenElseZero(mask, splat(1)); }

HWY_INLINE Floats softplus(Floats x) {
  return hn::Add(at_least(x, splat(0)), hn::Log1p(kF32, exp(hn::Neg(hn::Abs(x)))));
}

// The operations that are too rare or too long to be worth a copy for each vector of the strip.
HWY_NOINLINE void apply_in_memory(Operation operation, float* a, const float* b) {
  const auto vectors = [&](const auto& function) HWY_ATTR {
    HWY_UNROLL(1)
    for (Whole at = {}; at.index < kStrip; at.index += kLanes) {
      Fp32::store(function(Fp32::load(a, at), Fp32::load(b, at)), a, at);
    }
  };
  // NOLINTBEGIN(bugprone-macro-parentheses): the argument is a whole expression.
#define MEZZO_MAP(name, expression)                                                   \
  case Operation::name:                                                               \
    vectors([](Floats x, [[maybe_unused]] Floats y) HWY_ATTR { return expression; }); \
    break
  // NOLINTEND(bugprone-macro-parentheses)
  switch (operation) {
    MEZZO_MAP(absolute, hn::Abs(x));
    MEZZO_MAP(floor, hn::Floor(x));
    MEZZO_MAP(ceiling, hn::Ceil(x));
    MEZZO_MAP(is_nan, truth(hn::IsNaN(x)));
    MEZZO_MAP(square_root, hn::Sqrt(x));
    MEZZO_MAP(exp, exp(x));
    MEZZO_MAP(log, log(x));
    MEZZO_MAP(tanh, tanh(x));
    MEZZO_MAP(softplus, softplus(x));
    MEZZO_MAP(max, larger(x, y));
    MEZZO_MAP(min, smaller(x, y));
    MEZZO_MAP(equal, truth(hn::Eq(x, y)));
    MEZZO_MAP(less, truth(hn::Lt(x, y)));
    MEZZO_MAP(less_or_equal, truth(hn::Le(x, y)));
    case Operation::sine:
    case Operation::cosine: {
      const bool is_sine = operation == Operation::sine;
      // Highway's hold only so far.
      if (std::all_of(a, a + kStrip, [](float x) { return std::abs(x) < 1000; })) {
        vectors([=](Floats x, Floats)
                    HWY_ATTR { return is_sine ? hn::Sin(kF32, x) : hn::Cos(kF32, x); });
      } else {
        std::transform(a, a + kStrip, a,
                       [=](float x) { return is_sine ? std::sin(x) : std::cos(x); });
      }
      break;
    }
    default:
      std::transform(a, a + kStrip, b, a, [](float x, float y) { return std::pow(x, y); });
  }
#undef MEZZO_MAP
}

// `At` is Whole for a strip that has all its vectors and lanes, and Tail for any other.
template <class At>
class StripRun {
 public:
  HWY_INLINE StripRun(Machine& machine, const Place& place) : machine_(machine), place_(place) {}

  HWY_INLINE void run() {
    Strip a = {};
    for (const Instruction& instruction : machine_.code) {
      const auto [first, second] = instruction.numbers;
      switch (instruction.does) {
        case Does::apply:
          apply(instruction, a);
          break;
        case Does::move:
          a = operand(instruction, a);
          break;
        case Does::affine:
          MEZZO_EACH(a.vectors[i] = hn::MulAdd(a.vectors[i], splat(first), splat(second)));
          break;
        case Does::clamp:
          MEZZO_EACH(a.vectors[i] = at_most(at_least(a.vectors[i], splat(first)), splat(second)));
          break;
        case Does::keep:
          keep(a, instruction.place);
          break;
        case Does::store:
          store(a, instruction.place);
      }
    }
  }

 private:
  [[nodiscard]] HWY_INLINE At at(size_t first, size_t i, size_t step) const {
    if constexpr (std::is_same_v<At, Whole>) {
      return {first + (i * step)};
    } else {
      return {.index = first + (std::min(i, place_.last) * step), .count = place_.lanes};
    }
  }

  [[nodiscard]] HWY_INLINE float* slot(size_t number) const {
    return machine_.slots[number].data();
  }

  HWY_INLINE void keep(const Strip& strip, size_t number) {
    MEZZO_EACH(hn::Store(strip.vectors[i], kF32, slot(number) + (i * kLanes)));
  }

  [[nodiscard]] HWY_INLINE Strip kept(size_t number) const {
    Strip strip;
    MEZZO_EACH(strip.vectors[i] = hn::Load(kF32, slot(number) + (i * kLanes)));
    return strip;
  }

  template <class Format>
  [[nodiscard]] HWY_INLINE Strip load(const Plane& plane, const void* data) const {
    const size_t first = place_.offset(plane);
    const size_t step = place_.step(plane);
    Strip strip;
    if (plane.column_stride == 0) {
      using Number = std::conditional_t<std::is_same_v<Format, Fp32>, float, hwy::bfloat16_t>;
      const auto* numbers = static_cast<const Number*>(data);
      MEZZO_EACH(strip.vectors[i] =
                     splat(hwy::ConvertScalarTo<float>(numbers[at(first, i, step).index])));
    } else if (step == 0) {
      const Floats same = Format::load(data, at(first, 0, 0));
      MEZZO_EACH(strip.vectors[i] = same);
    } else {
      MEZZO_EACH(strip.vectors[i] = Format::load(data, at(first, i, step)));
    }
    return strip;
  }

  // A call would send the register through memory on every path, unless this one says that it does.
  HWY_INLINE Strip operand(const Instruction& instruction, Strip& a) {
    if (instruction.from == From::slot) return kept(instruction.place);
    if (instruction.from == From::number) {
      Strip strip;
      MEZZO_EACH(strip.vectors[i] = splat(instruction.numbers[0]));
      return strip;
    }
    const Plane& plane = machine_.planes[instruction.place];
    const void* data = machine_.data[instruction.place];
    if (HWY_UNLIKELY(plane.column_stride > 1 || plane.cell == Cell::boolean)) {
      keep(a, kMostTerms);
      gather(plane, data, Place(place_), slot(kMostTerms + 1));
      a = kept(kMostTerms);
      return kept(kMostTerms + 1);
    }
    return plane.cell == Cell::fp32 ? load<Fp32>(plane, data) : load<Bf16>(plane, data);
  }

  HWY_INLINE void store(Strip& a, size_t number) {
    const Plane& plane = machine_.planes[number];
    void* data = machine_.data[number];
    const size_t first = place_.offset(plane);
    const size_t step = place_.step(plane);
    if (plane.cell == Cell::fp32) {
      MEZZO_EACH(Fp32::store(a.vectors[i], data, at(first, i, step)));
    } else if (HWY_UNLIKELY(plane.cell == Cell::boolean)) {
      keep(a, kMostTerms);
      scatter_truths(slot(kMostTerms), plane, data, Place(place_));
      a = kept(kMostTerms);
    } else if (machine_.has_bf16_instructions) {
      MEZZO_EACH(at(first, i, step).store(rounded_natively(a.vectors[i]), kU16, data));
    } else {
      MEZZO_EACH(Bf16::store(a.vectors[i], data, at(first, i, step)));
    }
  }

  // In assembly, so that one SIMD target serves the CPUs with and without the instruction.
  static HWY_INLINE hn::Vec<decltype(kU16)> rounded_natively([[maybe_unused]] Floats x) {
    auto halves = hn::Zero(kU16);
#if HWY_TARGET <= HWY_AVX3
    asm("vcvtneps2bf16 %1, %0" : "=v"(halves.raw) : "v"(x.raw));
#endif
    return halves;
  }

  HWY_INLINE void apply(const Instruction& instruction, Strip& a) {
    auto& x = a.vectors;
    if (instruction.from != From::nowhere) {
      Strip b = operand(instruction, a);
      if (instruction.swaps) std::swap(a, b);
      combine(instruction, a, b);
    } else if (instruction.operation == Operation::sigmoid) {
      MEZZO_EACH(x[i] = sigmoid(x[i]));
    } else if (instruction.operation == Operation::erf) {
      MEZZO_EACH(x[i] = erf(x[i]));
    } else if (instruction.operation == Operation::round) {
      MEZZO_EACH(x[i] = Bf16::round(x[i]));
    } else {
      keep(a, kMostTerms);
      apply_in_memory(instruction.operation, slot(kMostTerms), slot(kMostTerms));
      a = kept(kMostTerms);
    }
  }

  HWY_INLINE void combine(const Instruction& instruction, Strip& a, const Strip& b) {
    auto& x = a.vectors;
    const auto& y = b.vectors;
    switch (instruction.operation) {
      case Operation::add:
        MEZZO_EACH(x[i] = hn::Add(x[i], y[i]));
        break;
      case Operation::subtract:
        MEZZO_EACH(x[i] = hn::Sub(x[i], y[i]));
        break;
      case Operation::multiply:
        MEZZO_EACH(x[i] = hn::Mul(x[i], y[i]));
        break;
      case Operation::divide:
        MEZZO_EACH(x[i] = hn::Div(x[i], y[i]));
        break;
      case Operation::leaky_relu:
        MEZZO_EACH(x[i] = hn::IfThenElse(hn::Lt(x[i], splat(0)), hn::Mul(x[i], y[i]), x[i]));
        break;
      case Operation::select: {
        const float* conditions = slot(instruction.condition);
        MEZZO_EACH(x[i] = hn::IfThenElse(
                       hn::Eq(hn::Load(kF32, conditions + (i * kLanes)), splat(0)), y[i], x[i]));
        break;
      }
      default:
        keep(a, kMostTerms);
        keep(b, kMostTerms + 1);
        apply_in_memory(instruction.operation, slot(kMostTerms), slot(kMostTerms + 1));
        a = kept(kMostTerms);
    }
  }

  Machine& machine_;
  const Place place_;
};

#undef MEZZO_EACH

HWY_NOINLINE void run_whole(Machine& machine, size_t row, size_t column, bool goes_down) {
  StripRun<Whole>(
      machine,
      {.row = row, .column = column, .goes_down = goes_down, .last = kVectors - 1, .lanes = kLanes})
      .run();
}

HWY_NOINLINE void run_part(Machine& machine, const Place& place) {
  StripRun<Tail>(machine, place).run();
}

void run_strip(Machine& machine, const Place& place) {
  place.last + 1 == kVectors&& place.lanes == kLanes
      ? run_whole(machine, place.row, place.column, place.goes_down)
      : run_part(machine, place);
}

void evaluate_strips(std::span<const Instruction> code, const Plane* planes, void* const* data,
                     size_t rows, size_t columns) {
  Machine machine;  // NOLINT(cppcoreguidelines-pro-type-member-init): the slots stay as they are.
  machine.code = code;
  machine.planes = planes;
  machine.data = data;
  machine.has_bf16_instructions =
      HWY_TARGET <= HWY_AVX3 && bf16_instructions() != Bf16Instructions::none;
  const size_t vectors = columns / kLanes;
  for (size_t row = 0; row < rows; row += kVectors) {
    const size_t height = std::min(kVectors, rows - row);
    // What is left of a row after its whole strips goes the way that takes fewer.
    const size_t along = height < vectors % kVectors ? vectors : vectors - (vectors % kVectors);
    for (size_t i = row; i < row + height; ++i) {
      for (size_t j = 0; j < along; j += kVectors) {
        run_strip(machine, {.row = i,
                            .column = j * kLanes,
                            .goes_down = false,
                            .last = std::min(kVectors, along - j) - 1,
                            .lanes = kLanes});
      }
    }
    for (size_t column = along * kLanes; column < columns; column += kLanes) {
      run_strip(machine, {.row = row,
                          .column = column,
                          .goes_down = true,
                          .last = height - 1,
                          .lanes = std::min(kLanes, columns - column)});
    }
  }
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(evaluate_strips);

void Formula::evaluate(std::span<void* const> data, size_t rows, size_t columns) const {
  HWY_DYNAMIC_DISPATCH(evaluate_strips)(instructions_, planes_.data(), data.data(), rows, columns);
}

}  // namespace mezzo::kernels
#endif
