// The list of update rules. update-inl.h includes it again for their arithmetic.

#include "kernels/step/rules/adagrad.h"
#include "kernels/step/rules/adam.h"
#include "kernels/step/rules/rmsprop.h"
#include "kernels/step/rules/sgd.h"

#ifndef MEZZO_KERNELS_RULES_ALL_H
#define MEZZO_KERNELS_RULES_ALL_H

#include <algorithm>
#include <variant>

namespace mezzo::kernels {

using UpdateRule = std::variant<Sgd, Adam, Adagrad, RmsProp>;

// Calls `body` with a rule of each type.
template <std::size_t kFirst = 0, class Body>
void for_each_rule(const Body& body) {
  if constexpr (kFirst < std::variant_size_v<UpdateRule>) {
    body(std::variant_alternative_t<kFirst, UpdateRule>());
    for_each_rule<kFirst + 1>(body);
  }
}

inline MomentList moments_of(const UpdateRule& rule) {
  return std::visit([](const auto& each) { return each.moments(); }, rule);
}

// `wanted`, or the nearest wider type that all of the rule's moments bear.
inline StateDtype bearable_type(const UpdateRule& rule, StateDtype wanted) {
  for (const Moment& moment : moments_of(rule)) {
    if (moment.is_used) wanted = std::min(wanted, moment.narrowest);
  }
  return wanted;
}

inline bool counts_steps(const UpdateRule& rule) {
  return std::visit([]<class Rule>(const Rule&) { return Rule::kCountsSteps; }, rule);
}

}  // namespace mezzo::kernels

#endif
