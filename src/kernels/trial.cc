#include "kernels/trial.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <random>

namespace mezzo::kernels {
namespace {

struct Kind {
  Dtype weights;
  bool has_master;
  Dtype gradient;
};

constexpr std::array<Kind, 9> kKinds = {{
    {.weights = Dtype::fp32, .has_master = false, .gradient = Dtype::fp32},
    {.weights = Dtype::bf16, .has_master = true, .gradient = Dtype::bf16},
    {.weights = Dtype::bf16, .has_master = true, .gradient = Dtype::fp32},
    {.weights = Dtype::bf16, .has_master = false, .gradient = Dtype::bf16},
    {.weights = Dtype::bf16, .has_master = false, .gradient = Dtype::fp32},
    {.weights = Dtype::fp16, .has_master = true, .gradient = Dtype::fp16},
    {.weights = Dtype::fp16, .has_master = true, .gradient = Dtype::fp32},
    {.weights = Dtype::fp16, .has_master = false, .gradient = Dtype::fp16},
    {.weights = Dtype::fp16, .has_master = false, .gradient = Dtype::fp32},
}};

constexpr std::array<UpdateRule, 4> kRules = {
    Sgd{.lr = 0.1, .maximize = true},
    Sgd{.lr = 0.01, .momentum = 0.9, .weight_decay = 0.1, .nesterov = true},
    Adam{.lr = 1e-3, .weight_decay = 0.1, .decoupled_weight_decay = true},
    Adam{.lr = 1e-2, .beta2 = 0.5, .weight_decay = 0.1, .amsgrad = true},
};

constexpr std::size_t kArrays = 6;  // Weights, master, gradient and moments.
constexpr std::size_t kGap = 16;
constexpr std::array<float, 2> kClips = {0.7F, NAN};  // They lie in the memory's first gap.

constexpr std::size_t room_for(std::size_t size) {
  return (divide_up(size * sizeof(float), kGap) + 2) * kGap;
}

constexpr std::size_t width_of(Dtype dtype) { return dtype == Dtype::fp32 ? 4 : 2; }

// Numbers of either sign below 2, and in fp16 subnormal ones too.
void fill(void* array, std::size_t size, Dtype dtype, std::mt19937& random) {
  for (std::size_t i = 0; i < size; ++i) {
    const auto bits = static_cast<std::uint32_t>(random());
    const std::uint32_t wide = (bits & 0x87FF'FFFFU) | 0x3800'0000U;
    const std::uint32_t half = dtype == Dtype::fp16 ? bits & 0xBFFFU : wide >> 16;
    const std::uint32_t value = dtype == Dtype::fp32 ? wide : half;
    static_assert(std::endian::native == std::endian::little);
    std::memcpy(static_cast<std::byte*>(array) + (i * width_of(dtype)), &value, width_of(dtype));
  }
}

Update made_up(std::byte* memory, std::size_t size, const Kind& kind, std::mt19937& random) {
  const auto array = [&](std::size_t index) { return memory + (index * room_for(size)); };
  fill(array(0), size, kind.weights, random);
  fill(array(1), size, Dtype::fp32, random);
  fill(array(2), size, kind.gradient, random);
  return {.weights = {.visible = {.data = array(0), .size = size, .dtype = kind.weights},
                      .master = kind.has_master ? array(1) : nullptr},
          .gradient = {.values = {.data = array(2), .size = size, .dtype = kind.gradient},
                       .multiplier = 0.3},
          .moments = {array(3), array(4), array(5)},
          .noise_key = static_cast<std::uint32_t>(random())};
}

}  // namespace

bool Trial::Outcome::agrees_with(const Outcome& other) const {
  return memory == other.memory &&
         std::abs(sum_of_squares - other.sum_of_squares) <= 1e-5 * other.sum_of_squares;
}

Trial::Trial(std::span<const std::size_t> sizes) {
  std::size_t bytes = 0;
  for (const std::size_t size : sizes) bytes += kArrays * room_for(size);
  memory_.resize(kGap + (bytes * kKinds.size() * kRules.size()));
  std::memcpy(memory_.data(), kClips.data(), sizeof kClips);
  std::mt19937 random(1);
  std::byte* next = memory_.data() + kGap;
  for (const std::size_t size : sizes) {
    for (const Kind& kind : kKinds) {
      for (const UpdateRule& rule : kRules) {
        const std::size_t shift = updates_.size() % 3 == 2 ? sizeof(float) : 0;
        updates_.emplace_back(made_up(next + shift, size, kind, random)).rule = rule;
        next += kArrays * room_for(size);
      }
    }
  }
}

double Trial::run_in(void* copy, const StepKernels& kernels) const {
  const auto move = [&](auto*& array) {
    if (array == nullptr) return;
    array = static_cast<std::byte*>(copy) + (static_cast<const std::byte*>(array) - memory_.data());
  };
  std::vector<Update> updates = updates_;
  std::vector<ScaledGradient> gradients;
  std::vector<Unscaling> unscalings;
  for (Update& update : updates) {
    move(update.weights.visible.data);
    move(update.weights.master);
    move(update.gradient.values.data);
    for (void*& moment : update.moments) move(moment);
    if (const std::size_t turn = gradients.size() % 7; turn < kClips.size()) {
      update.clip = static_cast<const float*>(copy) + turn;
    }
    // In place, or into the moment that only one rule has.
    const auto [values, size, dtype] = update.gradient.values;
    const Span own = {.data = const_cast<void*>(values), .size = size, .dtype = dtype};
    const Span wide = {.data = update.moments[2], .size = size, .dtype = Dtype::fp32};
    unscalings.push_back({.gradient = update.gradient,
                          .result = gradients.size() % kRules.size() == 0 ? wide : own});
    gradients.push_back(update.gradient);
  }
  kernels.update(updates);
  for (Update& update : updates) ++update.step;
  kernels.update(updates);
  kernels.unscale(unscalings);
  return kernels.scan(gradients);
}

Trial::Outcome Trial::run_on_host(const StepKernels& kernels) const {
  Outcome outcome = {.memory = memory_};
  outcome.sum_of_squares = run_in(outcome.memory.data(), kernels);
  return outcome;
}

}  // namespace mezzo::kernels
