#pragma once

// Which policy is in force on this thread. A region also turns on torch's own autocast flags, and
// takes its 16-bit type from them, so `torch.autocast` inside it means what it always does.
//
// Note [Islands]
// Models write `with torch.autocast(enabled=False): x.float() @ self.weight`, and count on fp32
// weights. So in a model such an island only stops the casts to 16 bits. Mixed types still meet in
// fp32, and the ops that need fp32 still get it. torch's flags stay off meanwhile.

#include <c10/core/ScalarType.h>

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "mezzo/policy.h"

namespace mezzo {

struct Region {
  Dtype dtype = Dtype::bf16;  // fp32: everything is computed in fp32.
  Policy policy;
  std::string scope;
  std::uint64_t model = 0;          // Identifies the initialized model whose forward pass this is.
  bool in_model = false;            // True in a compiled graph too, which knows no `model`.
  bool binds_models = false;        // Models called inside compute in fp32 too.
  bool called_by_function = false;  // See `in_users_function`.
  bool infers = false;              // The model was called in eval mode, with autograd off.
};

// A snapshot of a thread's region and autocast flags.
class ThreadState {
 public:
  static ThreadState capture();

  // Puts this thread back where it was when it entered a region.
  void restore() const;

  // Repeats this state for a recomputation, on any thread. Returns the state to restore.
  [[nodiscard]] ThreadState resume() const;

 private:
  struct Autocast {
    bool enabled = false;
    c10::ScalarType dtype = c10::ScalarType::Undefined;
  };

  std::shared_ptr<const Region> region_;
  const void* backward_node_ = nullptr;
  bool inside_op_ = false;
  bool marked_ = false;
  bool has_region_key_ = false;
  std::array<Autocast, 3> autocast_;
  bool autocast_cache_ = true;
};

// Each returns the state to restore on leaving. `enter_region` keeps the scope if given none.
[[nodiscard]] ThreadState enter_region(Dtype dtype, const Policy& policy,
                                       const std::string& scope = {});
[[nodiscard]] ThreadState enter_fp32();
// Lowers nothing, but lets 16-bit weights meet fp32 inputs.
[[nodiscard]] ThreadState enter_following();
[[nodiscard]] ThreadState enter_model(Region region);
[[nodiscard]] ThreadState enter_scope(std::string scope);
[[nodiscard]] ThreadState leave_regions();

// Null outside any region.
const Region* current_region();

// The same, but on autograd's thread for a GPU it also knows of the region in which the backward
// pass was started. It then returns one that stands for it, and `in_backward` is true.
const Region* region_for_op();

// Whether the paths of modules matter in this thread's region.
bool follows_scopes();

// Whether a module of that model, called now, would find its region as it needs it, and no tracer.
bool is_plainly_inside(std::uint64_t model);

// Whether the op at hand is in the `forward` of a Python autograd function. Its `backward` runs
// outside the region, and counts on the types that the code asks for. A module that the function
// calls does not count, and nor does what `torch.utils.checkpoint` will run again in the region.
bool in_users_function();

// Whether the op at hand belongs to a backward pass that was started inside the region.
bool in_backward();

// While it lives, the ops on this thread are parts of an op that the policy has already decided.
class InsideOp {
 public:
  InsideOp();
  InsideOp(const InsideOp&) = delete;
  InsideOp& operator=(const InsideOp&) = delete;
  ~InsideOp();

  static bool active();

 private:
  bool outer_;
};

}  // namespace mezzo
