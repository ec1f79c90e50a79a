#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "torch/step/step_control.h"

namespace mezzo {

// What a checkpoint holds for mezzo itself. Only `add` needs memory, and only `finish` changes any
// value.
class Restoration {
 public:
  void add(std::shared_ptr<Parameter> parameter, at::Tensor storage) {
    parameter->master().make_room_for(storage);
    masters_.emplace_back(std::move(parameter), std::move(storage));
  }

  void finish(StepControl& control, const std::optional<StepControl::State>& state) {
    // No dispatch mode gets the chance to fail between two masters.
    const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
    if (state) control.restore(*state);
    for (const auto& [parameter, storage] : masters_) parameter->master().restore_storage(storage);
    finished_ = true;
  }

  [[nodiscard]] bool finished() const { return finished_; }

 private:
  std::vector<std::pair<std::shared_ptr<Parameter>, at::Tensor>> masters_;
  bool finished_ = false;
};

}  // namespace mezzo
