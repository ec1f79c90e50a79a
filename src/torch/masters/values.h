#pragma once

// Reads and writes the fp32 values that a 16-bit tensor stands for.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>

#include "torch/devices.h"
#include "torch/tensors.h"

namespace mezzo {

// What is given one of these may leave its work there, so that many weights take one launch.
using MasterCopies = JobQueue<kernels::MasterCopy>;

// A mode of this thread, which is on while an object of the type lives.
template <class Tag>
class ThreadMode {
 public:
  ThreadMode() : outer_(std::exchange(flag(), true)) {}
  ThreadMode(const ThreadMode&) = delete;
  ThreadMode& operator=(const ThreadMode&) = delete;
  ~ThreadMode() { flag() = outer_; }

  static bool active() { return flag(); }

 private:
  static bool& flag() {
    thread_local bool is_on = false;
    return is_on;
  }

  bool outer_;
};

// Ops see 16-bit values and no masters. See Note [Edits of weights].
using WithoutMasters = ThreadMode<struct WithoutMastersTag>;
// A copy in a region is one that the model has asked for, and no cast of mezzo's.
using UsersCopy = ThreadMode<struct UsersCopyTag>;

// For work on a weight and its storage, whatever modes the caller is in.
struct OnWeight {
  explicit OnWeight(const at::Tensor& weight) : bookkeeping(weight.is_inference()) {}

  Bookkeeping bookkeeping;
  WithoutMasters without_masters;
};

// The master of a 16-bit tensor, or without one its value. Into `destination`, if that is defined.
at::Tensor read_master(const at::Tensor& tensor, at::Tensor destination, MasterCopies& copies);

// The same in a new tensor. One that does not have 16 bits is returned itself.
at::Tensor read_master(const at::Tensor& tensor);

// Stores `values` of any floating type in `tensor`, which gains a master if it has none.
void write_master(const at::Tensor& values, const at::Tensor& tensor, MasterCopies& copies);
void write_master(const at::Tensor& values, const at::Tensor& tensor);

// A new tensor of a 16-bit `type`, whose master has `values`.
at::Tensor with_master(const at::Tensor& values, at::ScalarType type);

// `target.copy_(source)`, from master to master. A 16-bit value without a master leaves the
// target's master as it is wherever it changes nothing.
void copy_with_master(const at::Tensor& target, const at::Tensor& source,
                      bool non_blocking = false);

// Rounds fp32 `values` into the 16-bit `target`, up or down at random and without bias.
void round_at_random(const at::Tensor& values, const at::Tensor& target, std::uint32_t noise_key,
                     MasterCopies& copies);

}  // namespace mezzo
