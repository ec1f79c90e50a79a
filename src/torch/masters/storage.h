#pragma once

// What is kept beside 16-bit memory that stands for fp32 values: int16 remainders for bf16, and an
// fp32 copy for fp16. See Note [The master of a bf16 weight].
//
// Note [Masters belong to memory]
// Programs reach a weight through `.data`, views, state dicts and new parameters around the same
// data. All of those have the weight's memory in common, so that is where a master is looked up.
// A stretch of memory *has a master* from the moment that it is marked. Its storage is made when
// the first value needs it, and until then the master is the 16-bit value itself.
//
// Nothing tells when a block of memory is freed. So a weight's masters go with its `MasterClaim`,
// that is with its model and its optimizers, and those of any other tensor are swept up some time
// after it.

#include <ATen/core/Tensor.h>

#include <memory>

#include "torch/tensors.h"

namespace mezzo {

// A quick test, which every tensor with a master passes and few others do.
inline bool may_have_master(const at::Tensor& tensor) {
  return is_watched(tensor.unsafeGetTensorImpl()->unsafe_storage());
}

// Of a 16-bit tensor that has memory of its own.
bool can_have_master(const at::Tensor& tensor);
bool has_master(const at::Tensor& tensor);
// Whether it is in the memory of a weight, and not in a copy or a result.
bool is_claimed(const at::Tensor& tensor);
void give_master(const at::Tensor& tensor);

// The type of the masters' weights anywhere in `memory`, or Undefined.
at::ScalarType type_with_masters(const c10::Storage& memory);

at::ScalarType master_storage_type(at::ScalarType type);

// Laid out like `tensor`. Undefined if none has been made.
at::Tensor master_storage(const at::Tensor& tensor);

// The same, but it gives the tensor a master and makes its storage, if need be.
at::Tensor make_master_storage(const at::Tensor& tensor);

// Takes `storage` itself if it can, because `torch.load` may fill that only later.
void adopt_master_storage(const at::Tensor& tensor, const at::Tensor& storage);

// Leaves the master at the 16-bit value.
void drop_master_storage(const at::Tensor& tensor);

// Moves the storage to new memory if a checkpoint still refers to it.
void unshare_master_storage(const at::Tensor& tensor);

// Says whether the storage has come from a checkpoint whose 16-bit values may still follow, and
// returns what was said before.
bool set_awaits_weights(const at::Tensor& tensor, bool awaits);

// Frees the masters of memory that is gone.
void sweep_masters();

// Ties the masters in a weight's memory to the life of an object, and follows the weight when it is
// given other memory.
class MasterClaim {
 public:
  MasterClaim() = default;
  MasterClaim(const MasterClaim&) = delete;
  MasterClaim& operator=(const MasterClaim&) = delete;
  ~MasterClaim();

  // Gives `weight` a master.
  void follow(const at::Tensor& weight);

  // Leaves the masters to the memory, for as long as that lasts.
  void release();

  // For a kernel that is about to write to the weight, after `follow`. Null without storage.
  [[nodiscard]] void* storage_data() const;

  struct Block;

 private:
  std::shared_ptr<Block> block_;
  at::DimVector sizes_;
  at::DimVector strides_;
  std::int64_t offset_ = 0;
};

// The elements of its memory from a tensor's first to behind its last.
struct Extent {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};
Extent extent_of(const at::Tensor& tensor);

}  // namespace mezzo
