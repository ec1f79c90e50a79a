#pragma once

#include <optional>
#include <vector>

#include "torch/step/parameter.h"

namespace mezzo {

// Gives weights new types in place, one at a time, so that all of it can be undone until `commit`.
// Every weight keeps its exact value until then, in its master if need be.
class Retyping {
 public:
  Retyping() = default;
  Retyping(const Retyping&) = delete;
  Retyping& operator=(const Retyping&) = delete;
  ~Retyping() = default;

  // The weight's gradient changes its type too. It has `gradient_type`, if that is given.
  void convert(const std::shared_ptr<Parameter>& parameter, at::ScalarType type,
               std::optional<at::ScalarType> gradient_type = {});

  // Takes 16-bit weights that share memory to fp32, where they still do.
  void widen_together(const Parameters& parameters);

  // For a weight that leaves training with mezzo. It gets `gradient`, unless that is undefined.
  void release(const std::shared_ptr<Parameter>& parameter, const at::Tensor& gradient);

  // Drops the masters of the weights that are to have none.
  void commit();
  [[nodiscard]] bool committed() const { return committed_; }

  // If there is no memory for that, a weight keeps its new type, and its value in its master.
  void undo();

 private:
  struct Change {
    std::shared_ptr<Parameter> parameter;
    at::ScalarType type;
    at::Tensor data;  // Undefined if the new data holds its values, and nothing else needs it.
    at::Tensor gradient;
    std::optional<at::ScalarType> gradient_type;
  };

  void replace(const std::shared_ptr<Parameter>& parameter, const at::Tensor& data,
               std::optional<at::ScalarType> gradient_type);

  std::vector<Change> changes_;
  Parameters released_;
  bool committed_ = false;
};

// Each group has two or more weights whose stretches of memory overlap.
std::vector<Parameters> groups_sharing_memory(const Parameters& parameters);

}  // namespace mezzo
