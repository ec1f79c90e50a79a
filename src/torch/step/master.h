#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "torch/devices.h"

namespace mezzo {

// What is given one of these may leave its work there, so that many weights take one launch.
using MasterCopies = JobQueue<kernels::MasterCopy>;

// A weight and the fp32 value that it stands for. See Note [The master of a bf16 weight].
// The weight may be written, moved, resized or cast from outside at any time.
class Master {
 public:
  // If not `exact`, as at O3, the weight is all there is.
  Master(at::Tensor weight, bool exact) : weight_(std::move(weight)), exact_(exact) {}

  [[nodiscard]] const at::Tensor& weight() const { return weight_; }
  [[nodiscard]] bool exact() const { return exact_; }

  // Changes the weight's type in place. A weight that is trained loses no bits.
  void convert(at::ScalarType type);

  // A new fp32 tensor, or for a weight that does not have 16 bits the weight's own data.
  [[nodiscard]] at::Tensor value() const;

  // Takes values from a checkpoint, in any floating type.
  void load(const at::Tensor& values);

  // Takes the fp32 result of an update. Without a master it is rounded at random.
  void update(const at::Tensor& values, std::uint32_t noise_key, MasterCopies& copies);

  // Takes what is kept beside the weight to the weight's device.
  void follow_weight();

  // For the kernels, which are about to write. The weight must satisfy `fits_jobs`.
  kernels::Weights for_kernels();

  // What is kept beside the weight: int16 remainders, an fp32 copy, or nothing.
  [[nodiscard]] at::Tensor storage() const;

  // Takes a `storage()` from a checkpoint. One for another format is ignored.
  void restore_storage(const at::Tensor& storage);

  // Takes the `storage()` of the original of which this is a copy.
  void adopt_storage(at::Tensor storage) { storage_ = std::move(storage); }

  // The fp32 copy beside an fp16 weight, brought up to date; otherwise as `value`.
  at::Tensor shared_value(MasterCopies& copies);

 private:
  [[nodiscard]] bool wants_storage() const;
  [[nodiscard]] at::ScalarType storage_type() const;
  void make_storage();
  // Into `destination`, if that is defined.
  at::Tensor read(at::Tensor destination, MasterCopies& copies) const;
  void write(const at::Tensor& values, MasterCopies& copies);

  at::Tensor weight_;
  at::Tensor storage_;
  bool exact_;
  // The optimizer's checkpoint came first, and the weights that belong to it may still follow.
  bool awaits_weights_ = false;
};

// Rounds fp32 `values` into the 16-bit `target`, up or down at random and without bias.
void round_at_random(const at::Tensor& values, const at::Tensor& target, std::uint32_t noise_key,
                     MasterCopies& copies);

}  // namespace mezzo
