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
using Quick = Instruction::Quick;
using Reading = Instruction::Reading;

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

constexpr hn::Rebind<std::uint8_t, FloatTag> kTruths;

HWY_INLINE Floats truth(hn::Mask<FloatTag> mask) { return hn::IfThenElseZero(mask, splat(1)); }

// For truths, and for numbers that lie apart.
HWY_NOINLINE void gather(const Plane& plane, const void* data, const Place& place, float* to) {
  for (size_t i = 0; i < kVectors; ++i, to += kLanes) {
    const Tail at = {.index = place.offset(plane) + (std::min(i, place.last) * place.step(plane)),
                     .count = place.lanes};
    if (plane.storage == Storage::boolean && plane.column_stride == 1) {
      hn::Store(hn::Min(hn::ConvertTo(kF32, hn::PromoteTo(kI32, at.load(kTruths, data))), splat(1)),
                kF32, to);
      continue;
    }
    const auto each = [&]<class T>(const T* from, const auto& widened) {
      for (size_t j = 0; j < place.lanes; ++j)
        to[j] = widened(from[at.index + (j * plane.column_stride)]);
    };
    hn::Store(splat(0), kF32, to);
    if (plane.storage == Storage::fp32) {
      each(static_cast<const float*>(data), std::identity());
    } else if (plane.storage == Storage::bf16) {
      each(static_cast<const hwy::bfloat16_t*>(data), hwy::F32FromBF16);
    } else {
      each(static_cast<const std::uint8_t*>(data),
           [](std::uint8_t x) { return x == 0 ? 0.0F : 1.0F; });
    }
  }
}

HWY_NOINLINE void store_truths(const float* from, const Plane& plane, void* data,
                               const Place& place) {
  for (size_t i = 0; i <= place.last; ++i) {
    const Floats truths = truth(hn::Not(hn::Eq(hn::Load(kF32, from + (i * kLanes)), splat(0))));
    const Tail at = {.index = place.offset(plane) + (i * place.step(plane)), .count = place.lanes};
    at.store(hn::DemoteTo(kTruths, hn::ConvertTo(kI32, truths)), kTruths, data);
  }
}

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

  // NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names.
#define MEZZO_QUICK(quick, reading)                              \
  case Instruction::code_of(Quick::quick, Reading::reading):     \
    run_quickly<Quick::quick, Reading::reading>(instruction, a); \
    break
#define MEZZO_READINGS(quick)    \
  MEZZO_QUICK(quick, fp32);      \
  MEZZO_QUICK(quick, bf16);      \
  MEZZO_QUICK(quick, same_fp32); \
  MEZZO_QUICK(quick, same_bf16); \
  MEZZO_QUICK(quick, slot)
  // NOLINTEND(bugprone-macro-parentheses)

  HWY_INLINE void run(const Instruction& instruction, Strip& a) {
    auto& x = a.vectors;
    const auto& [first, second] = instruction.numbers;
    switch (instruction.codes[place_.goes_down ? 1 : 0]) {
      MEZZO_READINGS(move);
      MEZZO_READINGS(add);
      MEZZO_READINGS(subtract);
      MEZZO_READINGS(multiply);
      MEZZO_QUICK(store, fp32);
      MEZZO_QUICK(store, bf16);
      case Instruction::code_of(Does::affine):
        MEZZO_EACH(x[i] = hn::MulAdd(x[i], splat(first), splat(second)));
        break;
      case Instruction::code_of(Does::clamp):
        MEZZO_EACH(x[i] = at_most(at_least(x[i], splat(first)), splat(second)));
        break;
      case Instruction::code_of(Does::sigmoid):
        MEZZO_EACH(x[i] = sigmoid(x[i]));
        break;
      case Instruction::code_of(Does::erf):
        MEZZO_EACH(x[i] = erf(x[i]));
        break;
      case Instruction::code_of(Does::keep):
        keep(a, instruction.place);
        break;
      default:
        run_slowly(instruction, a);
    }
  }

#undef MEZZO_READINGS
#undef MEZZO_QUICK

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

  // Of a plane whose columns lie together.
  template <class Format, bool kRepeats = false>
  [[nodiscard]] HWY_INLINE Strip load(const Instruction& instruction) const {
    const size_t row_stride = instruction.plane.row_stride;
    const auto* first = static_cast<const Format::Element*>(machine_.data[instruction.place]) +
                        (place_.row * row_stride) + place_.column;
    const size_t step = place_.goes_down ? row_stride : kLanes;
    Strip strip;
    MEZZO_EACH(strip.vectors[i] = Format::load(first, at(0, kRepeats ? 0 : i, step)));
    return strip;
  }

  template <class Format>
  HWY_INLINE void store(const Instruction& instruction, const Strip& a) const {
    const size_t row_stride = instruction.plane.row_stride;
    auto* first = static_cast<Format::Element*>(machine_.data[instruction.place]) +
                  (place_.row * row_stride) + place_.column;
    const size_t step = place_.goes_down ? row_stride : kLanes;
    if (std::is_same_v<Format, Bf16> && HWY_TARGET <= HWY_AVX3 && machine_.has_bf16_instructions) {
      MEZZO_EACH(at(0, i, step).store(rounded_natively(a.vectors[i]), kU16, first));
    } else {
      MEZZO_EACH(Format::store(a.vectors[i], first, at(0, i, step)));
    }
  }

  template <Quick kQuick, Reading kReading>
  HWY_INLINE void run_quickly(const Instruction& instruction, Strip& a) {
    using Format =
        std::conditional_t<kReading == Reading::bf16 || kReading == Reading::same_bf16, Bf16, Fp32>;
    constexpr bool kRepeats = kReading == Reading::same_fp32 || kReading == Reading::same_bf16;
    if constexpr (kQuick == Quick::store) {
      store<Format>(instruction, a);
    } else {
      const Strip b =
          kReading == Reading::slot ? kept(instruction.place) : load<Format, kRepeats>(instruction);
      auto& x = a.vectors;
      if constexpr (kQuick == Quick::move) a = b;
      if constexpr (kQuick == Quick::add) MEZZO_EACH(x[i] = hn::Add(x[i], b.vectors[i]));
      if constexpr (kQuick == Quick::subtract) MEZZO_EACH(x[i] = hn::Sub(x[i], b.vectors[i]));
      if constexpr (kQuick == Quick::multiply) MEZZO_EACH(x[i] = hn::Mul(x[i], b.vectors[i]));
    }
  }

  // Of a plane that has one number in each row.
  template <class Number>
  [[nodiscard]] HWY_INLINE Strip spread(const Instruction& instruction) const {
    const Plane& plane = instruction.plane;
    const auto* numbers = static_cast<const Number*>(machine_.data[instruction.place]);
    Strip strip;
    MEZZO_EACH(strip.vectors[i] = splat(hwy::ConvertScalarTo<float>(
                   numbers[at(place_.offset(plane), i, place_.step(plane)).index])));
    return strip;
  }

  // A call would send the register through memory on every path, unless its own says that it does.
  HWY_INLINE Strip operand(const Instruction& instruction, Strip& a) {
    if (instruction.from == From::slot) return kept(instruction.place);
    if (instruction.from == From::number) {
      Strip strip;
      MEZZO_EACH(strip.vectors[i] = splat(instruction.numbers[0]));
      return strip;
    }
    const Plane& plane = instruction.plane;
    if (plane.column_stride > 1 || plane.storage == Storage::boolean) {
      keep(a, kMostTerms);
      gather(plane, machine_.data[instruction.place], Place(place_), slot(kMostTerms + 1));
      a = kept(kMostTerms);
      return kept(kMostTerms + 1);
    }
    if (plane.storage == Storage::fp32)
      return plane.column_stride == 0 ? spread<float>(instruction) : load<Fp32>(instruction);
    return plane.column_stride == 0 ? spread<hwy::bfloat16_t>(instruction)
                                    : load<Bf16>(instruction);
  }

  // In assembly, so that one SIMD target serves the CPUs with and without the instruction.
  static HWY_INLINE hn::Vec<decltype(kU16)> rounded_natively([[maybe_unused]] Floats x) {
    auto halves = hn::Zero(kU16);
#if HWY_TARGET <= HWY_AVX3
    asm("vcvtneps2bf16 %1, %0" : "=v"(halves.raw) : "v"(x.raw));
#endif
    return halves;
  }

  HWY_INLINE void run_slowly(const Instruction& instruction, Strip& a) {
    if (instruction.from != From::nowhere) {
      Strip b = operand(instruction, a);
      if (instruction.swaps || instruction.does == Does::move) std::swap(a, b);
      if (instruction.does == Does::apply) combine(instruction, a, b);
    } else if (instruction.does == Does::apply && instruction.operation == Operation::round) {
      MEZZO_EACH(a.vectors[i] = Bf16::round(a.vectors[i]));
    } else {
      keep(a, kMostTerms);
      instruction.does == Does::store
          ? store_truths(slot(kMostTerms), instruction.plane, machine_.data[instruction.place],
                         Place(place_))
          : apply_in_memory(instruction.operation, slot(kMostTerms), slot(kMostTerms));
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

// The strips from `place` on that start before the column `end`.
template <class At, bool kGoesDown>
HWY_NOINLINE void run_strips(Machine& machine, const Place& first, size_t end) {
  Place place = first;
  if constexpr (std::is_same_v<At, Whole>) place.goes_down = kGoesDown;
  const std::span<const Instruction> code = machine.code;
  for (Strip a = {}; place.column < end; place.column += place.goes_down ? kLanes : kStrip) {
    for (const Instruction& instruction : code) StripRun<At>(machine, place).run(instruction, a);
  }
}

void run_from(Machine& machine, const Place& place, size_t end) {
  if (place.column == end) return;
  const auto whole = place.goes_down ? run_strips<Whole, true> : run_strips<Whole, false>;
  (place.last + 1 == kVectors && place.lanes == kLanes ? whole : run_strips<Tail, false>)(machine,
                                                                                          place,
                                                                                          end);
}

void evaluate_strips(std::span<const Instruction> code, void* const* data, size_t rows,
                     size_t columns) {
  Machine machine;  // NOLINT(cppcoreguidelines-pro-type-member-init): the slots stay as they are.
  machine.code = code;
  machine.data = data;
  machine.has_bf16_instructions = bf16_instructions() != Bf16Instructions::none;
  const size_t strips = columns - (columns % kStrip);
  const size_t vectors = columns - (columns % kLanes);
  const size_t rest = (vectors - strips) / kLanes;
  for (size_t row = 0; row < rows; row += kVectors) {
    const size_t height = std::min(kVectors, rows - row);
    // What is left of a row after its whole strips goes the way that takes fewer.
    const size_t along = height < rest ? vectors : strips;
    for (size_t i = row; i < row + height && along > 0; ++i) {
      run_from(machine, {.row = i, .last = kVectors - 1, .lanes = kLanes}, strips);
      run_from(machine, {.row = i, .column = strips, .last = rest - 1, .lanes = kLanes}, along);
    }
    const Place down = {
        .row = row, .column = along, .goes_down = true, .last = height - 1, .lanes = kLanes};
    run_from(machine, down, vectors);
    run_from(machine,
             {.row = row,
              .column = vectors,
              .goes_down = true,
              .last = down.last,
              .lanes = columns - vectors},
             columns);
  }
}

}  // namespace
}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mezzo::kernels {

HWY_EXPORT(evaluate_strips);

void Formula::evaluate(std::span<void* const> data, size_t rows, size_t columns) const {
  HWY_DYNAMIC_DISPATCH(evaluate_strips)(instructions_, data.data(), rows, columns);
}

}  // namespace mezzo::kernels
#endif
