// From terms to instructions. See Note [A machine with one register].

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>

#include "kernels/nn/pointwise.h"

namespace mezzo::kernels {
namespace {

using Does = Instruction::Does;
using From = Instruction::From;
using Quick = Instruction::Quick;
using Kind = Term::Kind;
using std::size_t;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// An operation with a number, as an instruction that may merge with its neighbours.
std::optional<Instruction> with_number(Operation operation, float number, bool comes_first) {
  const auto affine = [](float factor, float addend) {
    return Instruction{.does = Does::affine, .numbers = {factor, addend}};
  };
  if (std::isnan(number)) return std::nullopt;
  switch (operation) {
    case Operation::add:
      return affine(1, number);
    case Operation::subtract:
      return comes_first ? affine(-1, number) : affine(1, -number);
    case Operation::multiply:
      return affine(number, -0.0F);
    case Operation::max:
      return Instruction{.does = Does::clamp, .numbers = {number, kInfinity}};
    case Operation::min:
      return Instruction{.does = Does::clamp, .numbers = {-kInfinity, number}};
    default:
      return std::nullopt;
  }
}

// Never a product of a sum, which would lose what the sum cancels.
bool merge(Instruction& first, const Instruction& second) {
  if (first.does != second.does) return false;
  if (first.does == Does::clamp && second.numbers[0] == -kInfinity) {
    first.numbers[1] = std::min(first.numbers[1], second.numbers[1]);
    return true;
  }
  const float factor = first.numbers[0] * second.numbers[0];
  if (first.does != Does::affine || first.numbers[1] != 0 || !std::isnormal(factor)) return false;
  first.numbers = {factor, second.numbers[1]};
  return true;
}

class Compiler {
 public:
  Compiler(std::span<const Term> terms, bool is_exact, std::vector<Instruction>& code)
      : terms_(terms), is_exact_(is_exact), code_(code) {
    for (size_t i = terms.size(); i-- > 0;) {
      const Term& term = terms[i];
      if (term.kind == Kind::store || (term.kind == Kind::apply && last_use_[i] > 0)) {
        for (const size_t operand : term.operands)
          last_use_[operand] = std::max<size_t>(last_use_[operand], i);
      }
    }
  }

  void run() && {
    for (now_ = 0; now_ < terms_.size(); ++now_) {
      const Term& term = terms_[now_];
      if (term.kind == Kind::store) {
        move_in(term.operands[0]);
        code_.push_back({.does = Does::store, .place = term.plane});
      } else if (term.kind == Kind::apply && last_use_[now_] > 0) {
        apply(term);
        held_ = now_;
      }
    }
  }

 private:
  static constexpr size_t kNothing = kMostTerms;

  // The slot of a result has the number of its term.
  void keep_held() {
    if (kept_[held_]) return;
    code_.push_back({.does = Does::keep, .place = static_cast<std::uint8_t>(held_)});
    kept_[held_] = true;
  }

  void keep_held_if_used_from(size_t first) {
    if (held_ != kNothing && terms_[held_].kind == Kind::apply && last_use_[held_] >= first)
      keep_held();
  }

  [[nodiscard]] Instruction reading(Instruction instruction, size_t operand) const {
    const Term& term = terms_[operand];
    const bool is_loaded = term.kind == Kind::load && !kept_[operand];
    instruction.from = is_loaded ? From::plane : From::slot;
    instruction.place = is_loaded ? term.plane : static_cast<std::uint8_t>(operand);
    if (term.kind == Kind::number) {
      instruction.from = From::number;
      instruction.numbers[0] = term.number;
    }
    return instruction;
  }

  void move_in(size_t operand) {
    if (held_ == operand) return;
    keep_held_if_used_from(now_);
    code_.push_back(reading({.does = Does::move}, operand));
    held_ = operand;
  }

  void apply(const Term& term) {
    Instruction instruction = {.operation = term.operation};
    auto [a, b, c] = term.operands;
    if (term.operation == Operation::select) {
      if (!kept_[a]) move_in(a), keep_held();
      instruction.condition = std::exchange(a, std::exchange(b, c));
    }
    const bool is_unary = term.operation < Operation::add;
    instruction.swaps = !is_unary && a != b && (held_ == b || terms_[a].kind == Kind::number);
    if (instruction.swaps) std::swap(a, b);
    move_in(a);
    keep_held_if_used_from(!is_unary && a == b ? now_ : now_ + 1);
    const auto simpler = terms_[b].kind == Kind::number
                             ? with_number(term.operation, terms_[b].number, instruction.swaps)
                             : std::nullopt;
    if (!simpler) {
      code_.push_back(is_unary ? instruction : reading(instruction, b));
    } else if ((is_exact_ && simpler->does == Does::affine) || !merge(code_.back(), *simpler)) {
      code_.push_back(*simpler);
    }
  }

  std::span<const Term> terms_;
  bool is_exact_;  // Each operation must round as it is written.
  std::vector<Instruction>& code_;
  std::array<std::uint8_t, kMostTerms> last_use_ = {};
  std::array<bool, kMostTerms> kept_ = {};
  size_t now_ = 0;
  size_t held_ = kNothing;
};

std::optional<Quick> quick_of(const Instruction& instruction) {
  if (instruction.does == Does::store) return Quick::store;
  if (instruction.from != From::slot && instruction.from != From::plane) return std::nullopt;
  if (instruction.does == Does::move) return Quick::move;
  if (instruction.operation == Operation::add) return Quick::add;
  if (instruction.operation == Operation::multiply) return Quick::multiply;
  if (instruction.operation == Operation::subtract && !instruction.swaps) return Quick::subtract;
  return std::nullopt;
}

std::uint8_t code_of(const Instruction& instruction, bool goes_down) {
  using enum Instruction::Reading;
  const Plane& plane = instruction.plane;
  const std::optional<Quick> quick = quick_of(instruction);
  if (quick && instruction.from == From::slot) return Instruction::code_of(*quick, slot);
  if (quick && plane.storage != Storage::boolean && plane.column_stride == 1) {
    const bool repeats = goes_down && plane.row_stride == 0 && quick != Quick::store;
    const auto wide = repeats ? same_fp32 : fp32;
    const auto narrow = repeats ? same_bf16 : bf16;
    return Instruction::code_of(*quick, plane.storage == Storage::fp32 ? wide : narrow);
  }
  const bool applies = instruction.does == Does::apply;
  if (applies && instruction.operation == Operation::sigmoid)
    return Instruction::code_of(Does::sigmoid);
  return Instruction::code_of(
      applies && instruction.operation == Operation::erf ? Does::erf : instruction.does);
}

}  // namespace

Formula::Formula(std::span<const Term> terms, std::span<const Plane> planes) {
  instructions_.reserve(terms.size());
  const bool is_exact = std::ranges::any_of(terms, [&](const Term& term) {
    return term.kind == Kind::store ? planes[term.plane].storage != Storage::bf16
                                    : decides(term.operation);
  });
  Compiler(terms, is_exact, instructions_).run();
  for (Instruction& each : instructions_) {
    if (each.from == From::plane || each.does == Does::store) each.plane = planes[each.place];
    each.codes = {code_of(each, false), code_of(each, true)};
  }
}

}  // namespace mezzo::kernels
