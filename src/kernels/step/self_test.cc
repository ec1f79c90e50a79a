#include "kernels/step/self_test.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <random>

#include "core/formats.h"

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

// The first has no moments.
const std::vector<UpdateRule>& rules() {
  static const std::vector<UpdateRule> all = [] {
    std::vector<UpdateRule> examples;
    for_each_rule([&]<class Rule>(const Rule&) {
      for (const Rule& example : Rule::examples()) examples.emplace_back(example);
    });
    return examples;
  }();
  return all;
}

constexpr std::size_t kArrays = 3 + kMostMoments;  // Weights, master, gradient and moments.
constexpr std::size_t kGap = 16;

// What jobs read from the device's memory beside arrays. It lies at the memory's start.
struct alignas(kGap) Scalars {
  std::array<float, 2> clips = {0.7F, -1};
  std::array<std::int32_t, 2> passes = {0, 1};
  std::array<double, 4> sums = {0.3, 7, INFINITY, NAN};
  std::array<float, 4> factors = {};  // What `Clip` makes of the sums.
};

constexpr std::size_t room_for(std::size_t size) {
  return (divide_up(size * sizeof(float), kGap) + 2) * kGap;
}

// Numbers of either sign below 2, and in fp16 subnormal ones too.
void fill(void* array, std::size_t size, Dtype dtype, std::mt19937& random) {
  for (std::size_t i = 0; i < size; ++i) {
    const auto bits = static_cast<std::uint32_t>(random());
    const std::uint32_t wide = (bits & 0x87FF'FFFFU) | 0x3800'0000U;
    std::uint32_t value = wide;
    switch (dtype) {
      case Dtype::fp32:
        break;
      case Dtype::fp16:
        value = bits & 0xBFFFU;
        break;
      case Dtype::bf16:
        value = wide >> 16;
        break;
    }
    static_assert(std::endian::native == std::endian::little);
    std::memcpy(static_cast<std::byte*>(array) + (i * size_of(dtype)), &value, size_of(dtype));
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

// Steps through the types of moments, and so gives each rule and each kind of weights all of them.
void choose_moments(Update& update, std::size_t turn) {
  constexpr std::array kTypes = {StateDtype::fp32, StateDtype::bf16, StateDtype::int8};
  update.moment_type = bearable_type(update.rule, kTypes.at(turn % kTypes.size()));
  // Codes take a quarter of a moment's room, and the scales lie behind them.
  const std::size_t offset = divide_up(update.weights.visible.size, sizeof(float));
  for (std::size_t i = 0; i < update.scales.size(); ++i) {
    update.scales.at(i) = static_cast<float*>(update.moments.at(i)) + offset;
  }
}

// The arrays of the other jobs, for each size and kind of weights.
enum Spare : std::uint8_t { master, sum, carry, source, saved, buffer, original, kSpares };

void fill_spares(std::byte* memory, std::size_t size, bool spoilt, std::mt19937& random) {
  for (const Spare spare : {source, buffer, original}) {
    fill(memory + (spare * room_for(size)), size, Dtype::fp32, random);
  }
  const float infinity = INFINITY;
  std::byte* middle = memory + (buffer * room_for(size)) + (size / 2 * sizeof infinity);
  if (spoilt) std::memcpy(middle, &infinity, sizeof infinity);
}

// Each of these jobs leaves a result that no later one overwrites unread.
class OtherJobs {
 public:
  OtherJobs(Scalars* scalars, std::byte* spares) : scalars_(scalars), next_(spares) {}

  void add(const Weights& weights) {
    const auto [data, size, dtype] = weights.visible;
    const auto array = [&](Spare spare) -> void* { return next_ + (spare * room_for(size)); };
    const auto floats = [&](Spare spare) { return static_cast<float*>(array(spare)); };
    const Span total = {.data = array(sum), .size = size, .dtype = dtype};
    const std::size_t turn = reads_.size();
    const std::int32_t* passes = turn % 5 < 2 ? &scalars_->passes[turn % 5] : nullptr;
    reads_.push_back({.weights = weights, .values = floats(master)});
    conversions_.push_back({.from = {.data = array(source), .size = size}, .to = total});
    sums_.push_back({.sum = total, .carry = array(carry), .addend = data, .has_carry = false});
    writes_.push_back({.weights = weights,
                       .values = floats(source),
                       .direction = MasterCopy::write,
                       .noise_key = static_cast<std::uint32_t>(turn)});
    backups_.push_back({{.buffer = array(source),
                         .copy = array(saved),
                         .size = size / 2,
                         .width = std::size_t{2} << (turn % 3),
                         .passes = passes}});
    rollbacks_.push_back({.pair = {.buffer = array(buffer),
                                   .copy = array(original),
                                   .size = size,
                                   .width = sizeof(float),
                                   .passes = passes},
                          .exponent = 0x7F80'0000,
                          .statistic = turn % 4 < 2,
                          .skipped = true,
                          .clip = turn % 3 < 2 ? &scalars_->clips[turn % 3] : nullptr});
    next_ += kSpares * room_for(size);
  }

  void run(const StepKernels& kernels) {
    std::vector<Clip> clips;
    clips.reserve(scalars_->sums.size());
    for (std::size_t i = 0; i < scalars_->sums.size(); ++i) {
      clips.push_back(
          {.sum_of_squares = &scalars_->sums[i], .max_norm = 1, .factor = &scalars_->factors[i]});
    }
    for (const Jobs& jobs : {Jobs(reads_), Jobs(conversions_), Jobs(sums_)}) kernels.run(jobs);
    for (Accumulation& again : sums_) again.has_carry = true;
    for (const Jobs& jobs :
         {Jobs(sums_), Jobs(writes_), Jobs(backups_), Jobs(rollbacks_), Jobs(clips)}) {
      kernels.run(jobs);
    }
  }

 private:
  Scalars* scalars_;  // On the device, so only the addresses of its members may be used.
  std::byte* next_;
  std::vector<MasterCopy> reads_;
  std::vector<Conversion> conversions_;
  std::vector<Accumulation> sums_;
  std::vector<MasterCopy> writes_;
  std::vector<Backup> backups_;
  std::vector<Rollback> rollbacks_;
};

}  // namespace

bool SelfTest::Outcome::agrees_with(const Outcome& other) const {
  return memory == other.memory &&
         std::abs(sum_of_squares - other.sum_of_squares) <= 1e-5 * other.sum_of_squares;
}

SelfTest::SelfTest(std::span<const std::size_t> sizes) {
  std::size_t bytes = 0;
  for (const std::size_t size : sizes) bytes += room_for(size) * kKinds.size();
  spares_ = sizeof(Scalars) + (bytes * kArrays * rules().size());
  memory_.resize(spares_ + (bytes * kSpares));
  const Scalars scalars;
  std::memcpy(memory_.data(), &scalars, sizeof scalars);
  std::mt19937 random(1);
  std::byte* next = memory_.data() + sizeof scalars;
  std::byte* next_spares = memory_.data() + spares_;
  for (const std::size_t size : sizes) {
    for (const Kind& kind : kKinds) {
      for (const UpdateRule& rule : rules()) {
        const std::size_t shift = updates_.size() % 3 == 2 ? sizeof(float) : 0;
        updates_.emplace_back(made_up(next + shift, size, kind, random)).rule = rule;
        choose_moments(updates_.back(), updates_.size() / 2);
        next += kArrays * room_for(size);
      }
      fill_spares(next_spares, size, /*spoilt=*/random() % 2 == 0, random);
      next_spares += kSpares * room_for(size);
    }
  }
}

double SelfTest::run_in(void* copy, const StepKernels& kernels) const {
  const auto move = [&]<class T>(T*& array) {
    if (array == nullptr) return;
    const auto offset = reinterpret_cast<const std::byte*>(array) - memory_.data();
    array = reinterpret_cast<T*>(static_cast<std::byte*>(copy) + offset);
  };
  auto* const scalars = static_cast<Scalars*>(copy);
  OtherJobs others(scalars, static_cast<std::byte*>(copy) + spares_);
  std::vector<Update> updates = updates_;
  std::vector<ScaledGradient> gradients;
  std::vector<Unscaling> unscalings;
  for (Update& update : updates) {
    move(update.weights.visible.data);
    move(update.weights.master);
    move(update.gradient.values.data);
    for (void*& moment : update.moments) move(moment);
    for (float*& scales : update.scales) move(scales);
    if (const std::size_t turn = gradients.size() % 11; turn < scalars->clips.size()) {
      update.clip = &scalars->clips[turn];
    }
    if (gradients.size() % rules().size() == 0) others.add(update.weights);
    // In place, or into a moment that the rule does not have.
    const auto [values, size, dtype] = update.gradient.values;
    const Span own = {.data = const_cast<void*>(values), .size = size, .dtype = dtype};
    const Span wide = {.data = update.moments[2], .size = size, .dtype = Dtype::fp32};
    unscalings.push_back({.gradient = update.gradient,
                          .result = gradients.size() % rules().size() == 0 ? wide : own});
    gradients.push_back(update.gradient);
  }
  kernels.run(updates);
  for (Update& update : updates) ++update.step;
  kernels.run(updates);
  kernels.run(unscalings);
  others.run(kernels);
  return kernels.scan(gradients);
}

SelfTest::Outcome SelfTest::run_on_host(const StepKernels& kernels) const {
  Outcome outcome = {.memory = memory_};
  outcome.sum_of_squares = run_in(outcome.memory.data(), kernels);
  return outcome;
}

}  // namespace mezzo::kernels
