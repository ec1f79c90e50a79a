#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/MaybeOwned.h>

#include <cstdint>

#include "torch/masters/storage.h"
#include "torch/masters/values.h"

namespace mezzo {

// A weight and the fp32 value that it stands for. See Note [Masters belong to memory].
// The weight may be written, moved, resized or cast from outside at any time.
class Master {
 public:
  // If not `exact`, as at O3, no step leaves more than the weight.
  Master(at::Tensor weight, bool exact);

  [[nodiscard]] const at::Tensor& weight() const { return *weight_; }
  [[nodiscard]] bool exact() const { return exact_; }

  // From now on the caller keeps the weight alive. Python's collector cannot see a reference from
  // here, and would never free a model that one of its own weights refers to, as through a hook.
  void borrow_weight();

  // Gives the weight a master, also if it has got other memory since last time.
  void follow_weight();

  // Lets the master outlive this object.
  void leave_to_memory();

  // A new fp32 tensor, or for a weight that does not have 16 bits the weight's own data.
  [[nodiscard]] at::Tensor value();
  [[nodiscard]] at::Tensor value(MasterCopies& copies);

  // The fp32 copy beside an fp16 weight, brought up to date; otherwise as `value`.
  at::Tensor shared_value(MasterCopies& copies);

  // Takes values from a checkpoint, in any floating type. One checkpoint gives a frozen weight no
  // storage.
  void load(const at::Tensor& values);

  // Takes the fp32 result of an update. Without a master it is rounded at random.
  void update(const at::Tensor& values, std::uint32_t noise_key, MasterCopies& copies);

  // For the kernels, which are about to write. The weight must satisfy `fits_jobs`.
  kernels::Weights for_kernels(std::uint32_t noise_key);

  // What is kept beside the weight: int16 remainders, an fp32 copy, or nothing.
  [[nodiscard]] at::Tensor storage();

  // Take a `storage()` from a checkpoint, in two halves of which only the first needs memory. One
  // for another format is ignored.
  void make_room_for(const at::Tensor& storage);
  void restore_storage(const at::Tensor& storage);

  // Takes the `storage()` of the original of which this is a copy.
  void adopt_storage(const at::Tensor& storage);

 private:
  void catch_up();
  [[nodiscard]] bool fits(const at::Tensor& storage) const;

  c10::MaybeOwned<at::Tensor> weight_;
  // Keeps what `weight_` points to readable, as a tensor without data or gradient.
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> lifeline_;
  MasterClaim claim_;
  bool exact_;
  bool was_loaded_ = false;
  bool follows_ = false;  // To look at a weight's value does not give it a master.
};

}  // namespace mezzo
