#pragma once

// Note [Edits of weights]
// Programs change weights outside any optimizer that mezzo knows: they decay them, average them,
// copy them and put them back. In 16 bits a small change is lost. So these ops run in fp32:
//
//   - Any op that writes to a tensor with a master. It reads and writes the master.
//   - Copies of such a tensor, and arithmetic of its size. A 16-bit result gets a master too, so
//     `w.data = w.data * 0.999 + v.data * 0.001` loses nothing.
//   - A product of it and an fp32 tensor, or a write of it to one, which PyTorch would refuse.
//
// Two more that PyTorch would refuse need no master: the QR factorization by which orthogonal
// weights are initialized, and a product of mixed types in the backward of a user's function.
//
// A model's passes may contain edits too, but their other ops must stay fast and give activations
// no masters. So in a region the second kind leaves out mezzo's own casts, whatever autograd
// records, a weight that meets a plain tensor, and all of an inference.
//
// The kernels are on the dispatch key BackendSelect, which every call passes just before it reaches
// a device, and where these ops have nothing else.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <cstdint>

#include "torch/masters/storage.h"
#include "torch/masters/values.h"

namespace mezzo {

enum class Edit : std::uint8_t {
  write,       // Any op that writes to an argument.
  overwrite,   // It does not read what it writes to, so it needs no storage to be made.
  arithmetic,  // In place or not.
  join,        // `cat` and sums, which count only outside regions.
  look_up,
  each,  // A `_foreach_` op, which is run tensor by tensor.
  product,
  factorization,  // It has no 16-bit kernel, so it is an edit of any 16-bit tensor.
  copy,
  like,  // `zeros_like`, from which optimizers and averages make their state.
};

// The op at hand is an edit although autograd records it. See Note [Averages that autograd
// records].
using InAverage = ThreadMode<struct InAverageTag>;

// What decides whether a call is an edit.
class Operands {
 public:
  void add(const at::Tensor& tensor, bool written);
  [[nodiscard]] bool amount_to(Edit edit) const;

 private:
  std::int64_t largest_ = 0;
  std::int64_t largest_with_master_ = 0;
  bool writes_master_ = false;
  bool writes_storage_ = false;
  bool reads_storage_ = false;
  bool has_derived_ = false;  // A copy or a result that has a master.
  bool has_plain_ = false;    // A tensor without one, and no number.
  bool has_fp32_ = false;
  bool has_plain_16_bits_ = false;
  bool requires_grad_ = false;
};

// A quick test for an op that writes to nothing. False if it is no edit, whatever it reads.
bool may_read_masters(Edit edit, bool requires_grad);

// Runs a call for which `Operands::amount_to` holds. `keys` are those after BackendSelect.
void run_edit(Edit edit, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
              c10::Stack& stack);

// Whether the op writes to that argument.
bool is_written(const c10::Argument& argument);

// Registers the kernels, once for the process.
void intercept_edits();

}  // namespace mezzo
