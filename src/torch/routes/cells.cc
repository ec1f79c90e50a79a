#include "torch/routes/cells.h"

#include <c10/util/ScopeExit.h>

#include <utility>

#include "torch/cast/arguments.h"
#include "torch/cast/value_facts.h"
#include "torch/routes/functions.h"
#include "torch/routes/table.h"

namespace mezzo {
namespace {

// Undefined unless the op at hand is called by a cell itself.
at::ScalarType& type_of_cell() {
  thread_local at::ScalarType type = at::ScalarType::Undefined;
  return type;
}

auto with_type_of_cell(at::ScalarType type) {
  return c10::make_scope_exit(
      [outer = std::exchange(type_of_cell(), type)] { type_of_cell() = outer; });
}

}  // namespace

bool is_state_of_cell(const Call& call, std::size_t argument) {
  return argument == 1 && call.facts().values->kind == Kind::gated_cell;
}

void run_cell(Call& call) {
  const auto in_cell = with_type_of_cell(data_type(call));
  call.run_in_parts();
}

bool run_part_of_cell(Call& call) {
  const at::ScalarType type = type_of_cell();
  if (type == at::ScalarType::Undefined) return false;
  const bool is_gates = call.facts().name.starts_with("aten::_thnn_fused_");
  if (!is_gates && !call.facts().multiplies) return false;
  const auto in_part = with_type_of_cell(at::ScalarType::Undefined);
  cast_arguments(call, is_gates ? at::kFloat : type);
  const Fused& fused = call.facts().fused;
  if (is_gates) {
    call.run();
  } else if (call.device() != at::kCPU || fused.run == nullptr || !fused.run(call)) {
    run_on_route(call, type);
  }
  const NoAutocast no_autocast;
  cast_results(call, at::kFloat);
  return true;
}

}  // namespace mezzo
