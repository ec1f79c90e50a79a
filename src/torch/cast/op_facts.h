#pragma once

// What casting has to know about an op beyond its class in the policy.

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/policy_changes.h"

namespace c10 {
class OperatorHandle;
}

namespace mezzo {

class Call;
struct ValueFacts;

enum class Role : std::uint8_t {
  other,      // Not a tensor, or not one to cast.
  input,      // A tensor or a list of them.
  written,    // Never cast.
  parameter,  // A norm's weight or bias, which stays in fp32 beside 16-bit data.
  statistic,  // A norm's running mean or variance: fp32, and written whatever the schema says.
  mask,       // Added to attention scores.
  fill,       // A number, or a tensor of one, that stands for "very large".
};

// How an op runs once its inputs have 16 bits, in place of its own kernel. See routes.h.
using Route = void (*)(Call&);

struct Routes {
  Route cpu = nullptr;
  Route cuda = nullptr;
};

// A kernel of mezzo's own for the CPU, and the class whose contract it meets. See fused.h.
struct Fused {
  bool (*run)(Call&) = nullptr;
  OpClass op_class = OpClass::follow;
};

struct OpFacts {
  std::size_t index = 0;  // Small, and different for each op.
  std::string name;       // As the policy knows it.
  std::vector<Role> roles;
  std::optional<std::size_t> dtype_argument;
  std::optional<std::size_t> sparse_argument;
  bool custom = false;
  bool promotes = false;     // Takes inputs of different types as they are.
  bool multiplies = false;   // A matrix product at heart, so slow without 16-bit instructions.
  bool fp32_inside = false;  // Its 16-bit kernel computes in fp32, as `mixed` asks.
  bool random = false;
  bool keeps_statistics = false;
  std::shared_ptr<const ValueFacts> values;
  Routes routes;
  Fused fused;
  mutable std::atomic<bool> reported_unknown = false;
  std::atomic<bool> withdrawn =
      false;  // The op was deregistered, and may be back with a new schema.
};

// Null for an op that mezzo leaves alone.
std::shared_ptr<OpFacts> facts_about(const c10::OperatorHandle& op);

}  // namespace mezzo
