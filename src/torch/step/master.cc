#include "torch/step/master.h"

#include "torch/masters/edits.h"
#include "torch/tensors.h"

namespace mezzo {

Master::Master(at::Tensor weight, bool exact)
    : weight_(c10::MaybeOwned<at::Tensor>::owned(std::move(weight))),
      lifeline_(weight_->getIntrusivePtr()),
      exact_(exact) {}

void Master::borrow_weight() {
  const at::Tensor owned = weight();
  weight_ = c10::MaybeOwned<at::Tensor>::borrowed(owned);
}

void Master::follow_weight() {
  follows_ = true;
  if (is_16_bit(weight().scalar_type())) intercept_edits();
  claim_.follow(weight());
}

void Master::leave_to_memory() {
  follows_ = false;
  claim_.release();
}

void Master::catch_up() {
  if (follows_) follow_weight();
}

at::Tensor Master::storage() {
  catch_up();
  return master_storage(weight());
}

kernels::Weights Master::for_kernels(std::uint32_t noise_key) {
  follow_weight();
  void* storage = claim_.storage_data();
  if (storage != nullptr && !exact_) {
    // What an edit has left in the master still counts on average.
    MasterCopies copies;
    update(value(), ~noise_key, copies);
    copies.run();
    storage = nullptr;
  } else if (storage == nullptr && exact_ && can_have_master(weight())) {
    storage = make_master_storage(weight()).mutable_data_ptr();
  }
  return {.visible = mutable_span(weight()), .master = storage};
}

at::Tensor Master::value(MasterCopies& copies) {
  catch_up();
  if (is_16_bit(weight().scalar_type())) return read_master(weight(), {}, copies);
  const Bookkeeping guard(weight().is_inference());
  return weight().detach();
}

at::Tensor Master::value() {
  MasterCopies copies;
  at::Tensor values = value(copies);
  copies.run();
  return values;
}

at::Tensor Master::shared_value(MasterCopies& copies) {
  follow_weight();
  if (!exact_ || !can_have_master(weight()) ||
      master_storage_type(weight().scalar_type()) != at::kFloat) {
    return value(copies);
  }
  return read_master(weight(), make_master_storage(weight()), copies);
}

void Master::update(const at::Tensor& values, std::uint32_t noise_key, MasterCopies& copies) {
  follow_weight();
  if (exact_) {
    write_master(values, weight(), copies);
    return;
  }
  round_at_random(values, weight(), noise_key, copies);
  drop_master_storage(weight());
}

void Master::load(const at::Tensor& values) {
  follow_weight();
  const OnWeight guard(weight());
  // A frozen weight that is loaded again and again is a moving average.
  const bool moves = std::exchange(was_loaded_, true) || master_storage(values).defined();
  const bool is_trained = exact_ && weight().requires_grad();
  if (can_have_master(weight()) && (storage().defined() || is_trained || moves)) {
    unshare_master_storage(weight());
    copy_with_master(weight(), values.detach());
  } else {
    weight().copy_(values);
  }
}

bool Master::fits(const at::Tensor& storage) const {
  return can_have_master(weight()) && storage.sizes() == weight().sizes() &&
         storage.scalar_type() == master_storage_type(weight().scalar_type());
}

void Master::make_room_for(const at::Tensor& storage) {
  follow_weight();
  if (!fits(storage)) return;
  unshare_master_storage(weight());
  make_master_storage(weight());
}

void Master::restore_storage(const at::Tensor& storage) {
  if (!fits(storage)) return;
  const Bookkeeping guard;
  make_master_storage(weight()).copy_(storage);
  set_awaits_weights(weight(), true);
}

void Master::adopt_storage(const at::Tensor& storage) {
  if (fits(storage)) adopt_master_storage(weight(), storage);
  follow_weight();
}

}  // namespace mezzo
