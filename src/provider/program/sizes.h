#pragma once

// An exporter spells the shape for a Reshape as a Shape, a Gather and an Unsqueeze for each of its
// sizes, and a Concat. Those are most of a transformer's nodes, and a decoder is planned again for
// each token. So each such list becomes one step, which reads the sizes from their tensors.

#include <optional>
#include <unordered_map>

#include "provider/program/program.h"

namespace mezzo::provider {

class SizeLists {
 public:
  explicit SizeLists(const std::vector<Tensor>& constants) : constants_(constants) {}

  // Takes each step in order, and may replace it. Those that fed it may be needed no more.
  void simplify(Step& step);

 private:
  // The size of a variable along an axis, or else a constant.
  struct Size {
    Operand variable;
    std::int64_t number = 0;
  };
  struct List {
    std::vector<Size> sizes;
    bool is_scalar = false;
  };

  [[nodiscard]] std::optional<List> list_of(Operand variable) const;
  [[nodiscard]] std::optional<List> result_of(const Step& step) const;

  const std::vector<Tensor>& constants_;                 // By variable.
  std::unordered_map<std::size_t, std::size_t> shapes_;  // From a Shape's result to its input.
  std::unordered_map<std::size_t, List> lists_;
};

}  // namespace mezzo::provider
