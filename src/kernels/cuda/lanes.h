#pragma once

// Note [One arithmetic, two devices]
// Formats, masters, random rounding and the update rules are written once, in Highway's ops. This
// file is one more target for that code, whose vector is the four elements that a GPU's thread
// takes at a time. Each op rounds as on a CPU with FMA, so the two devices give the same bits. It
// is also plain C++, so that a host can run the threads one by one. A file that includes it cannot
// include Highway.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define HWY_INLINE __host__ __device__ __forceinline__
#define MEZZO_EACH_LANE _Pragma("unroll") for (size_t i = 0; i < kWidth; ++i)
#else
#define HWY_INLINE inline
#define MEZZO_EACH_LANE for (size_t i = 0; i < kWidth; ++i)
#endif

#define MEZZO_CUDA_LANES
#define HWY_NAMESPACE cuda
#define HWY_BEFORE_NAMESPACE() static_assert(true)
#define HWY_AFTER_NAMESPACE() static_assert(true)
#define HWY_ATTR
// Like that target, this one widens fp16's infinity and NaN as what they are.
#define HWY_TARGET HWY_AVX2
#define HWY_AVX2 (1 << 9)  // NOLINT(modernize-macro-to-enum): Highway's name.

// NOLINTBEGIN(readability-identifier-naming, readability-named-parameter): these are Highway's.
namespace mezzo::kernels::cuda::hwy {

#ifdef __CUDACC__
using float16_t = __half;
#else
using float16_t = _Float16;
#endif

namespace cuda {

inline constexpr std::size_t kWidth = 4;

template <class T>
struct ScalableTag {
  using Lane = T;
};

// Aligned, so that one instruction moves it.
template <class T>
struct alignas(kWidth * sizeof(T)) Lanes {
  std::array<T, kWidth> lane;
};

template <class Tag>
using TFromD = Tag::Lane;
template <class Tag>
using Vec = Lanes<TFromD<Tag>>;
template <class T, class Tag>
using Rebind = ScalableTag<T>;
template <class Tag>
using RebindToUnsigned = ScalableTag<std::uint32_t>;
template <class Tag>
using RebindToSigned = ScalableTag<std::int32_t>;

constexpr std::size_t MaxLanes(auto) { return kWidth; }

template <class Function, class... T>
HWY_INLINE auto each(Function function, Lanes<T>... arguments) {
  Lanes<decltype(function(arguments.lane[0]...))> result;
  MEZZO_EACH_LANE result.lane[i] = function(arguments.lane[i]...);
  return result;
}

// Unlike Highway's, these two need the vector's alignment.
template <class T>
HWY_INLINE Lanes<T> LoadU(ScalableTag<T>, const T* from) {
  return *reinterpret_cast<const Lanes<T>*>(from);
}
template <class T>
HWY_INLINE void StoreU(Lanes<T> value, ScalableTag<T>, T* to) {
  *reinterpret_cast<Lanes<T>*>(to) = value;
}

template <class T>
HWY_INLINE Lanes<T> LoadN(ScalableTag<T>, const T* from, std::size_t count) {
  Lanes<T> result;
  MEZZO_EACH_LANE result.lane[i] = i < count ? from[i] : T{};
  return result;
}
template <class T>
HWY_INLINE void StoreN(Lanes<T> value, ScalableTag<T>, T* to, std::size_t count) {
  MEZZO_EACH_LANE if (i < count) to[i] = value.lane[i];
}

template <class T>
HWY_INLINE Lanes<T> Set(ScalableTag<T>, std::type_identity_t<T> value) {
  return {{value, value, value, value}};
}
template <class T>
HWY_INLINE Lanes<T> Iota(ScalableTag<T>, std::type_identity_t<T> first) {
  return {{first, first + 1, first + 2, first + 3}};
}
HWY_INLINE Lanes<bool> FirstN(auto, std::size_t count) {
  return {{count > 0, count > 1, count > 2, count > 3}};
}
HWY_INLINE Lanes<bool> RebindMask(auto, Lanes<bool> mask) { return mask; }

template <class To, class From>
HWY_INLINE Lanes<To> BitCast(ScalableTag<To>, Lanes<From> value) {
  static_assert(sizeof(To) == sizeof(From));
  Lanes<To> result;
  std::memcpy(static_cast<void*>(&result), &value, sizeof result);
  return result;
}

// An integer must fit the new type. A float is rounded to nearest, with ties to even.
template <class To, class From>
HWY_INLINE Lanes<To> ConvertTo(ScalableTag<To>, Lanes<From> value) {
  return each([](From x) { return static_cast<To>(x); }, value);
}
HWY_INLINE auto PromoteTo(auto tag, auto value) { return ConvertTo(tag, value); }
HWY_INLINE auto DemoteTo(auto tag, auto value) { return ConvertTo(tag, value); }
// Only to bytes does it saturate, as Highway's does.
HWY_INLINE Lanes<std::uint8_t> DemoteTo(ScalableTag<std::uint8_t> tag, Lanes<std::int32_t> value) {
  return ConvertTo(tag, each([](std::int32_t x) { return std::clamp(x, 0, 0xFF); }, value));
}

template <class T>
HWY_INLINE T GetLane(Lanes<T> value) {
  return value.lane[0];
}
template <class T>
HWY_INLINE T ReduceMax(ScalableTag<T>, Lanes<T> value) {
  T largest = value.lane[0];
  MEZZO_EACH_LANE largest = value.lane[i] > largest ? value.lane[i] : largest;
  return largest;
}

template <int kBits, class T>
HWY_INLINE Lanes<T> ShiftLeft(Lanes<T> value) {
  return each([](T x) { return x << kBits; }, value);
}
template <int kBits, class T>
HWY_INLINE Lanes<T> ShiftRight(Lanes<T> value) {
  return each([](T x) { return x >> kBits; }, value);
}

#define MEZZO_LANEWISE(Name, parameters, ...)                         \
  template <class... T>                                               \
  HWY_INLINE auto Name(Lanes<T>... arguments) {                       \
    return each([] parameters { return __VA_ARGS__; }, arguments...); \
  }

// clang-format off
MEZZO_LANEWISE(Add, (auto a, auto b), a + b)
MEZZO_LANEWISE(Sub, (auto a, auto b), a - b)
MEZZO_LANEWISE(Mul, (auto a, auto b), a * b)
MEZZO_LANEWISE(Div, (float a, float b), a / b)
MEZZO_LANEWISE(And, (auto a, auto b), a & b)
MEZZO_LANEWISE(Or, (auto a, auto b), a | b)
MEZZO_LANEWISE(Xor, (auto a, auto b), a ^ b)
MEZZO_LANEWISE(Eq, (auto a, auto b), a == b)
MEZZO_LANEWISE(Le, (auto a, auto b), a <= b)
MEZZO_LANEWISE(Ge, (auto a, auto b), a >= b)
MEZZO_LANEWISE(IsNaN, (float a), a != a)
MEZZO_LANEWISE(Abs, (float a), fabsf(a))
MEZZO_LANEWISE(Sqrt, (float a), sqrtf(a))
MEZZO_LANEWISE(Floor, (float a), floorf(a))
MEZZO_LANEWISE(Min, (auto a, auto b), a < b ? a : b)
MEZZO_LANEWISE(Max, (auto a, auto b), a > b ? a : b)
MEZZO_LANEWISE(CopySign, (float a, float b), copysignf(a, b))
MEZZO_LANEWISE(MulAdd, (float a, float b, float c), fmaf(a, b, c))
MEZZO_LANEWISE(NegMulAdd, (float a, float b, float c), fmaf(-a, b, c))
MEZZO_LANEWISE(Clamp, (float a, float low, float high), fminf(fmaxf(a, low), high))
MEZZO_LANEWISE(IfThenElse, (bool mask, auto yes, auto no), mask ? yes : no)
MEZZO_LANEWISE(IfThenElseZero, (bool mask, auto yes), mask ? yes : 0)
MEZZO_LANEWISE(IfThenZeroElse, (bool mask, auto no), mask ? 0 : no)
// clang-format on

#undef MEZZO_LANEWISE
#undef MEZZO_EACH_LANE

}  // namespace cuda
}  // namespace mezzo::kernels::cuda::hwy
// NOLINTEND(readability-identifier-naming, readability-named-parameter)
