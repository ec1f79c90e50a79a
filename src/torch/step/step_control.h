#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "core/loss_scaler.h"
#include "mezzo/options.h"
#include "torch/step/buffer_backup.h"
#include "torch/step/deferred_check.h"
#include "torch/step/gradient_scan.h"

namespace mezzo {

inline constexpr std::int64_t kCheckpointVersion = 2;

// What the first pass over the gradients finds.
struct GradientCheck {
  bool finite = true;
  double norm = 0;
  double clip = 1;  // Brings the norm within `max_grad_norm`.
  // If it is set, only the device knows the rest yet. See Note [Steps that do not wait].
  std::shared_ptr<DeferredCheck> deferred;
};

// Takes the place of `sum_of_squares` where several processes have to agree on a step. Minus
// infinity says that their loss scales differ.
using Measure = std::function<at::Tensor(const Parameters&)>;

// One loss scale, one decision to skip and one norm, for the optimizers that were prepared
// together. Those are its members, numbered from 0. driver.h has the order of a step's calls.
class StepControl {
 public:
  struct State {
    LossScaler::State scaler;
    std::int64_t steps = 0;  // Skipped ones too. Keys the random rounding.

    // Calls `visit` with the key of each field in a checkpoint, and the field.
    void for_each_field(const auto& visit) {
      visit("scale", scaler.scale);
      visit("clean_steps", scaler.clean_steps);
      visit("skips_at_floor", scaler.skips_at_floor);
      visit("skipped_steps", scaler.skipped_steps);
      visit("skipped", scaler.skipped);
      visit("scales", scaler.scales);
      visit("steps", steps);
    }
  };

  StepControl(const Options& options, std::size_t members);

  void set_parameters(std::size_t member, Parameters parameters);
  // Sets the member's parameters anew if `weights` are still theirs, and returns whether they are.
  bool renew_parameters(std::size_t member, std::span<const at::TensorImpl* const> weights);
  [[nodiscard]] const Parameters& parameters(std::size_t member) const {
    return members_.at(member).parameters;
  }
  // The numbers of the member's parameters that have a gradient hook of the user's.
  [[nodiscard]] std::vector<std::size_t> hooked_parameters(std::size_t member) const;
  // Weights that scaled losses may reach, but that are in no member. While they live, they learn
  // each pass's scale too.
  void add_bystanders(const Parameters& parameters);
  // Its buffers are rolled back when a step is skipped.
  void add_backup(std::shared_ptr<BufferBackup> backup);

  // Scans this member's gradients and all others that wait for a step, and moves the scale,
  // unless another member has just done so. Only a fused step can take a deferred check.
  GradientCheck check_gradients(std::size_t member, const Measure& measure = {},
                                bool may_defer = false);
  // Its two halves, for an optimizer that evaluates the loss several times in a step.
  [[nodiscard]] GradientCheck scan(std::size_t member, const Measure& measure = {});
  void update_scale(std::size_t member, const GradientCheck& check);
  // The latest check, once the host knows it. Whatever reads the scaler calls this first.
  GradientCheck await_check();
  // Warns of a run of skipped steps, and throws TrainingError if it has gone on for too long.
  void end_step(std::size_t member);

  // To be called before and after the member's gradients are cleared.
  void note_clearing(std::size_t member);
  void forget_gradients(std::size_t member);

  // Notices the gradients that were set by hand.
  void adopt_gradients(std::size_t member) const { adopt_gradients(members_.at(member)); }
  std::vector<at::Tensor> master_params(std::size_t member);
  // Says that the user has got hold of true gradients, from which any that are set by hand come.
  void forget_clearing();

  // For Note [Clipping by hand]. The scale of a waiting gradient in `memory`, or 1.
  [[nodiscard]] double scale_in(const c10::Storage& memory) const;
  [[nodiscard]] bool has_weight_in(const c10::Storage& memory) const;
  bool first_to_be_warned() { return !std::exchange(has_warned_, true); }

  [[nodiscard]] std::optional<StateDtype> state_dtype() const { return state_dtype_; }
  bool first_to_hear_of_state(std::size_t member) {
    return !std::exchange(members_.at(member).knows_of_state, true);
  }

  // Ends what `Parameter::expose_master_params` began: the master parameters' values go to the
  // weights.
  void copy_back_master_params(std::size_t member) const;

  [[nodiscard]] std::uint32_t noise_key(std::size_t member, std::size_t index) const;
  [[nodiscard]] Stats stats();
  [[nodiscard]] bool scales() const { return scaler_.scales(); }
  [[nodiscard]] State state();
  void restore(const State& state);

  // `loss` times the scale, in a form that follows the scale when a CUDA graph replays it. See
  // Note [Passes in a CUDA graph].
  at::Tensor scale_in_graph(const at::Tensor& loss);
  // Sets up what that needs, which a capture cannot do.
  void prepare_for_graphs();

  // Bracket a backward pass from a scaled loss. These two and `set_parameters` may be called from
  // several threads at once.
  void begin_backward(double scale);
  void end_backward();

 private:
  struct Member {
    Parameters parameters;
    at::Tensor cleared;   // The true sum of squares. See Note [Gradients put back].
    bool stepped = true;  // On the latest check.
    bool knows_of_state = false;
  };

  void watch(const Parameters& parameters) const;
  at::Tensor measure_gradients(std::size_t member, const Measure& measure);
  [[nodiscard]] GradientCheck check_of(double sum_of_squares) const;
  [[nodiscard]] bool can_defer(std::size_t member, at::Device device) const;
  void expect_scale(double scale);
  void move_scale(bool overflowed);
  void pass_scale_to_graphs();
  void adopt_gradients(const Member& member) const;
  [[nodiscard]] Parameters living_bystanders() const;
  [[nodiscard]] std::uint64_t arrivals() const;
  Parameters reduced_parameters();

  LossScaler scaler_;
  double max_grad_norm_;
  std::optional<Dtype> grad_dtype_;
  std::optional<StateDtype> state_dtype_;
  std::vector<Member> members_;
  std::set<std::weak_ptr<Parameter>, std::owner_less<>> bystanders_;
  std::vector<std::shared_ptr<BufferBackup>> backups_;
  GradientCheck check_;
  std::shared_ptr<DeferredCheck> read_;  // Its pinned memory must not be freed during a capture.
  at::Tensor replay_scale_;              // In pinned memory, from where each replay copies it.
  bool scales_in_graph_ = false;
  std::string overflowed_;  // The parameters at fault, while the scaler is stuck.
  std::uint64_t checked_arrivals_ = 0;
  std::mutex mutex_;
  std::mutex awaiting_;  // Several threads may scale losses.
  int running_passes_ = 0;
  // Hooks may take many steps in one pass. They move the scale as one step would.
  enum class InPass : std::uint8_t { no_step, clean_steps, overflow } in_pass_ = InPass::no_step;
  bool has_warned_ = false;
  std::uint64_t arrivals_before_backward_ = 0;
  // A gradient that is set by hand is a true one, unless the last scaled pass reached no `.grad`:
  // then it is what `autograd.grad` returned from that pass.
  double scale_by_hand_ = 1;
  std::int64_t steps_ = 0;
};

// The loss to call `backward` on. One backward pass has one scale: the lowest among `controls`.
at::Tensor scale_loss(const at::Tensor& loss,
                      std::span<const std::shared_ptr<StepControl>> controls);

// Throws InputError for a checkpoint that this release cannot read.
void require_checkpoint_version(std::int64_t version);

}  // namespace mezzo
