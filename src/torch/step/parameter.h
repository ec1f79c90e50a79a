#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "torch/step/master.h"
#include "torch/step/unscaling.h"

namespace mezzo {

class Parameter;
using Parameters = std::vector<std::shared_ptr<Parameter>>;

// A weight in training: its master, and what is known about the tensor in its `.grad`.
//
// Note [The scale of a gradient]
// The loss scale can change while gradients wait for a step, and `master_params` unscales them.
// So each parameter remembers the scale that its own gradient carries, and brings that gradient to
// the scale of a backward pass when the next addend arrives.
//
// Note [Gradients put back]
// Gradient surgery copies scaled gradients, clears them, and assigns a combination. Other code
// discards them and assigns true ones. What is assigned is taken to be scaled only if Python has
// seen the cleared gradients, and if its norm is nearer to their scaled norm than to their true
// one.
//
// Note [Gradients from other processes]
// DistributedDataParallel and FSDP write to `.grad` behind autograd's back, also for a weight that
// this process has not used. So a *reduced* parameter brings its gradient to the scale of a pass
// before that starts, and looks at it again when the pass is over.
//
// Note [Passes in a CUDA graph]
// A replay writes to `.grad` and to a model's buffers, and none of mezzo's code runs meanwhile. So
// a gradient that has arrived during a capture counts as new at every step, the graph reads the
// loss scale from the host's memory, and whatever a replay keeps for the next one (a carry, the
// copies of buffers) is memory that a warm-up has left in place. The step itself is never captured.
class Parameter : public std::enable_shared_from_this<Parameter> {
 public:
  Parameter(at::Tensor weight, bool exact);
  Parameter(const Parameter&) = delete;
  Parameter& operator=(const Parameter&) = delete;
  ~Parameter();

  [[nodiscard]] Master& master() { return master_; }
  [[nodiscard]] const at::Tensor& weight() const { return master_.weight(); }

  // Its path in the model, for messages. Empty if it is in none.
  [[nodiscard]] const std::string& name() const { return name_; }
  void set_name(std::string name) { name_ = std::move(name); }

  // Makes sure that arriving gradients pass through this object, or that they no longer do.
  void watch();
  void unwatch();
  [[nodiscard]] bool watched() const { return watched_; }
  // Whether the weight has a gradient hook of the user's.
  [[nodiscard]] bool has_other_hooks() const;

  // The scale of the backward pass that is starting, or 0 once it is over.
  void expect_scale(double scale);
  [[nodiscard]] double scale_of_pass() const;
  // The scale in a `.grad` that waits for a step.
  [[nodiscard]] double pending_scale() const {
    return pending_ && weight().grad().defined() ? scale_ : 1;
  }

  // See Note [Gradients from other processes]. A dense `.grad` then keeps the weight's type, as
  // DistributedDataParallel demands, even if autograd has summed the weight's uses in fp32.
  void set_reduced(bool reduced) { reduced_ = reduced; }
  [[nodiscard]] bool reduced() const { return reduced_; }
  void await_reduction();
  void notice_reduction();

  // Returns what is left for autograd to add to `.grad`.
  at::Tensor receive(const at::Tensor& addend);

  // Says that the running backward pass has added to `.grad`.
  void note_arrival();

  // A gradient that was set by hand is taken to carry `scale`. See Note [Gradients put back].
  void adopt_gradient(double scale);
  // Whether Python has had `.grad` in its hands.
  [[nodiscard]] bool gradient_was_seen() const;
  // To be called before `.grad` is cleared. Returns whether it may be put back with its scale.
  bool note_clearing();
  void forget_clearing() { cleared_scale_ = 1; }
  // Whether that may just have happened, and then with which scale. Otherwise 1.
  [[nodiscard]] double scale_put_back() const;

  [[nodiscard]] Gradient gradient() const;

  // For each parameter a tensor whose `.grad` is the true gradient: the weight, or for fp16 a
  // *master parameter*, which is an fp32 tensor with the master's values.
  static std::vector<at::Tensor> unscale(const Parameters& parameters);

  // Multiplies the true gradients by `factor`. One in fp16 only gets another scale, where a master
  // parameter's gradient would take four more bytes for each element.
  static void clip(const Parameters& parameters, double factor);

  // What an optimizer that needs fp32 updates in place of each weight, with the true gradient times
  // `clip`. For a weight that is frozen or does not have 16 bits, the weight itself.
  static std::vector<at::Tensor> expose_master_params(const Parameters& parameters, double clip);
  void copy_back_master_param(std::uint32_t noise_key, MasterCopies& copies);
  // Ends that without a change to the weight.
  void discard_master_param() { exposed_ = false; }

  // To be called when the weight may have moved to another device.
  void follow_weight();

  // The scale of the gradients that a graph's next replays will write, if it writes this one.
  void set_replay_scale(double scale) { scale_ = replayed_ ? scale : scale_; }

  // After a step, and after the gradient was cleared.
  void settle();

  // Set if a gradient was not finite before the user could clip it into range.
  void mark_overflow() { overflowed_ = true; }
  [[nodiscard]] bool overflowed() const { return overflowed_ && weight().grad().defined(); }
  // Whether part of the gradient came from a loss that was not scaled.
  [[nodiscard]] bool arrived_unscaled() const { return unscaled_ && weight().grad().defined(); }
  // Whether the gradient is new since the last step.
  [[nodiscard]] bool pending() const { return pending_; }
  // Changes whenever a gradient arrives or is set by hand.
  [[nodiscard]] std::uint64_t arrivals() const { return arrivals_; }

 private:
  struct Queues;

  // Recognises a tensor without keeping its memory.
  class Seen {
   public:
    void remember(const at::Tensor& tensor);
    [[nodiscard]] bool is(const at::Tensor& tensor) const;
    [[nodiscard]] bool is_unchanged(const at::Tensor& tensor) const;

   private:
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor_{
        c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>()};
    std::int64_t version_ = 0;
  };

  // Brings the sum so far to the scale of the pass. One that has to be made gets `type`.
  void prepare_sum(at::ScalarType type);
  void rescale(double scale);
  void add_with_carry(const at::Tensor& addend);
  // Whether the master parameter's gradient is the one that counts, and the end of that.
  [[nodiscard]] bool published() const;
  void withdraw();
  void fill_master_param(const at::Tensor& values, Queues& queues);
  at::Tensor unscale(Queues& queues);
  void keep_rescaling_out_of_graphs();
  void drop_carry();

  Master master_;
  std::string name_;
  std::atomic<double> expected_scale_ = 0;
  double scale_ = 1;
  double cleared_scale_ = 1;
  at::Tensor carry_;         // See Note [Summing gradients in 16 bits].
  at::Tensor master_param_;  // Keeps its identity, because optimizers key their state by it.
  at::Tensor not_a_number_;  // The master parameter's values between steps.
  Seen source_;   // The master parameter's gradient counts only while `.grad` is still this.
  Seen settled_;  // The `.grad` at the end of the last step.
  Seen awaited_;  // The `.grad` at the start of the last scaled pass.
  // Of the last scaled `.grad`, which thus `is_watched`. See Note [Clipping by hand].
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> scaled_memory_;
  std::atomic<std::uint64_t> arrivals_ = 0;
  bool watched_ = false;
  bool reduced_ = false;
  bool replayed_ = false;  // See Note [Passes in a CUDA graph].
  bool has_carry_ = false;
  bool pending_ = false;
  bool handed_out_ = false;
  bool exposed_ = false;
  bool unscaled_ = false;
  bool overflowed_ = false;
};

void use_fp32_gradients(const at::Tensor& weight);

}  // namespace mezzo
