// See Note [Moments in 8 bits]. GPUs run this too: see Note [One arithmetic, two devices].

#if defined(MEZZO_KERNELS_CODES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEZZO_KERNELS_CODES_INL_H
#undef MEZZO_KERNELS_CODES_INL_H
#else
#define MEZZO_KERNELS_CODES_INL_H
#endif

#include <algorithm>

#include "kernels/formats-inl.h"
#include "kernels/step/codes.h"

HWY_BEFORE_NAMESPACE();
namespace mezzo::kernels::HWY_NAMESPACE {

inline constexpr hn::Rebind<std::uint8_t, FloatTag> kU8;
inline constexpr hn::Rebind<std::int8_t, FloatTag> kI8;
using Integers = hn::Vec<decltype(kI32)>;

// The bits of a float, shifted right by this, count levels.
inline constexpr int kLevelShift = 20;

// Where level 0 lies among the bits of floats, if the scale is 1.
constexpr std::int32_t origin_of(std::int32_t top_level) {
  return 0x3F80'0000 - (top_level << kLevelShift);
}

// The level of a magnitude that has been divided by its scale, which may lie outside the range.
// Bits 4 to 19 of `noise` count. Half a step of those keeps a value on its level, although the
// division has changed its last bits.
template <std::int32_t kTopLevel>
HWY_INLINE Integers round_to_level(Floats share, Bits noise) {
  constexpr auto kOffset = static_cast<std::uint32_t>(8 - origin_of(kTopLevel));
  const Bits offset = hn::Or(hn::And(noise, splat_bits(0xF'FFF0)), splat_bits(kOffset));
  return hn::ShiftRight<kLevelShift>(hn::BitCast(kI32, hn::Add(bits_of(share), offset)));
}

// Each of these two loads and stores values that are divided by their scale.
struct SquareCode {
  static constexpr std::int32_t kTop = 0xFF;

  static HWY_INLINE Floats load(const void* codes, auto at) {
    constexpr std::int32_t kOrigin = origin_of(kTop);
    const Integers level = hn::PromoteTo(kI32, at.load(kU8, codes));
    return hn::BitCast(kF32, hn::Add(hn::ShiftLeft<kLevelShift>(level), hn::Set(kI32, kOrigin)));
  }
  static HWY_INLINE void store(Floats share, Bits noise, void* codes, auto at) {
    at.store(hn::DemoteTo(kU8, round_to_level<kTop>(share, noise)), kU8, codes);  // Saturates.
  }
  static HWY_INLINE Floats magnitude(Floats value) { return value; }
};

struct SignedCode {
  static constexpr std::int32_t kTop = 0x7F;

  static HWY_INLINE Floats load(const void* codes, auto at) {
    constexpr std::int32_t kOrigin = origin_of(kTop);
    constexpr std::uint32_t kLevel = kTop << kLevelShift;
    // Widening has copied the sign into all the upper bits.
    const Integers code = hn::PromoteTo(kI32, at.load(kI8, codes));
    const Bits bits = hn::And(hn::BitCast(kU32, hn::ShiftLeft<kLevelShift>(code)),
                              splat_bits(0x8000'0000 | kLevel));
    const auto is_zero = hn::Eq(hn::And(bits, splat_bits(kLevel)), splat_bits(0));
    return hn::BitCast(kF32, hn::IfThenZeroElse(is_zero, hn::Add(bits, splat_bits(kOrigin))));
  }
  static HWY_INLINE void store(Floats share, Bits noise, void* codes, auto at) {
    const Integers level = hn::Max(round_to_level<kTop>(hn::Abs(share), noise), hn::Set(kI32, 0));
    const Bits sign = hn::And(hn::ShiftRight<24>(bits_of(share)), splat_bits(0x80));
    const Bits code = hn::Or(hn::BitCast(kU32, hn::Min(level, hn::Set(kI32, kTop))), sign);
    at.store(hn::DemoteTo(kU8, hn::BitCast(kI32, code)), kU8, codes);
  }
  static HWY_INLINE Floats magnitude(Floats value) { return hn::Abs(value); }
};

template <class Code>
HWY_INLINE Floats load_codes(const Codes& codes, auto at) {
  return hn::Mul(Code::load(codes.bytes, at), splat(codes.scales[at.index / kCodesPerScale]));
}

// A *team* is the threads that work on one block of codes together. On a CPU that is one thread.
struct Alone {
  static constexpr size_t kVectors = kCodesPerScale / kLanes;  // That the caller holds.

  // Calls `body` with the number and the place of each of those vectors.
  template <class Body>
  HWY_INLINE void for_own_vectors(const Body& body) const {
    for_each_vector(begin, end, [&](auto at) HWY_ATTR { body((at.index - begin) / kLanes, at); });
  }
  // The same for all members, and of all their lanes.
  [[nodiscard]] static HWY_INLINE std::int32_t largest(Integers bits) {
    return hn::ReduceMax(kI32, bits);
  }
  // Whether the caller is the one that stores the scale.
  [[nodiscard]] static HWY_INLINE bool leads() { return true; }

  size_t begin;
  size_t end;
};

// The new values of a block, which have to wait until their scale is known. Its methods are called
// in this order, and it may then serve another block.
template <class Code, class Team>
class PendingCodes {
 public:
  HWY_INLINE void start() { largest_ = hn::Set(kI32, 0); }

  HWY_INLINE void put(size_t number, Floats value, auto at) {
    values_[number] = at.padded(value, 0);
    // As integers, among which a NaN has the same place on every device.
    largest_ = hn::Max(largest_, hn::BitCast(kI32, Code::magnitude(values_[number])));
  }

  HWY_INLINE void store_scale(const Codes& codes, const Team& team) {
    // These limits keep each level, and the inverse of the scale, normal numbers.
    const std::int32_t bits =
        std::clamp(team.largest(largest_), (127 - 94) << 23, (127 + 126) << 23);
    const float scale = hn::GetLane(hn::BitCast(kF32, hn::Set(kI32, bits)));
    if (team.leads()) codes.scales[team.begin / kCodesPerScale] = scale;
    inverse_ = 1 / scale;
  }

  // The noise of the block's element number i is `noise + i * stride`.
  HWY_INLINE void store_codes(const Codes& codes, const Team& team, std::uint32_t noise,
                              std::uint32_t stride) const {
    const Floats inverse = splat(inverse_);
    const Bits noises = hn::Add(hn::Mul(hn::Iota(kU32, 0), splat_bits(stride)), splat_bits(noise));
    team.for_own_vectors([&](size_t number, auto at) HWY_ATTR {
      const auto first = static_cast<std::uint32_t>(at.index - team.begin);
      Code::store(hn::Mul(values_[number], inverse), hn::Add(noises, splat_bits(first * stride)),
                  codes.bytes, at);
    });
  }

 private:
  Floats values_[Team::kVectors];  // NOLINT(*-avoid-c-arrays): a template would drop its alignment.
  Integers largest_;
  float inverse_;
};

// Of the block that starts at `begin`, in a CPU thread's chunk.
HWY_INLINE Alone team_at(size_t begin, const Chunk& chunk) {
  static_assert(kChunkSize % kCodesPerScale == 0);
  return {.begin = begin, .end = std::min(begin + kCodesPerScale, chunk.end)};
}

}  // namespace mezzo::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
