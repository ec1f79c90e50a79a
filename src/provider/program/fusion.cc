#include "provider/program/fusion.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <stdexcept>

#include "provider/program/copy.h"

namespace mezzo::provider {

using kernels::Operation;
using kernels::Term;
using Kind = Term::Kind;

// One sweep in the making.
struct Fusion {
  struct Store {
    std::size_t term;
    std::size_t plane;
  };

  Source source;  // Only its sizes, if the sweep has none.
  Few<Term, 12> terms;
  std::bitset<kernels::kMostTerms> may_skip;  // Roundings that only a stored result needs.
  std::vector<Tensor> tensors;                // Each has the source's sizes.
  Few<std::pair<std::weak_ptr<Buffer>, Element>, 6> results;
  Few<Store, 2> stores;
  std::size_t age = 0;

  std::uint8_t add(const Term& term) {
    terms.push_back(term);
    return static_cast<std::uint8_t>(terms.size() - 1);
  }

  std::uint8_t add_plane(Tensor tensor) {
    tensors.push_back(std::move(tensor));
    return static_cast<std::uint8_t>(kFirstTensorPlane + tensors.size() - 1);
  }

  // For one more op, and for a store of each result.
  [[nodiscard]] bool has_room() {
    results.erase(
        std::ranges::remove_if(results, [](auto& each) { return each.first.expired(); }).begin(),
        results.end());
    return terms.size() + results.size() + 8 <= kernels::kMostTerms &&
           kFirstTensorPlane + tensors.size() + results.size() + 5 <= kernels::kMostPlanes;
  }
};

namespace {

std::shared_ptr<Fusion> new_fusion(Source source) {
  thread_local std::size_t count = 0;
  auto fusion = std::make_shared<Fusion>();
  fusion->source = std::move(source);
  fusion->age = ++count;
  return fusion;
}

// `layout` is dense.
Tensor result_of(const std::shared_ptr<Fusion>& fusion, std::size_t term, Tensor layout,
                 Element type) {
  layout.type = type;
  layout.offset = 0;
  layout.buffer = std::make_shared<Buffer>();
  layout.buffer->size = count_of(layout.shape) * size_of(type);
  layout.buffer->fusion = fusion;
  layout.buffer->term = term;
  fusion->results.emplace_back(layout.buffer, type);
  return layout;
}

bool is_lazy(const Tensor& tensor) {
  return tensor.buffer && tensor.buffer->fusion && is_whole(tensor);
}

// A tensor of the shape of `result`, with the sizes of the sweep that computes that.
std::optional<Tensor> aligned(const Tensor& tensor, const Tensor& result, const Fusion& fusion) {
  return viewed(permuted(tensor, order_of(result)), fusion.source.sizes);
}

std::optional<float> number_of(const Argument& argument) {
  const Tensor& tensor = argument.tensor;
  if (!tensor.buffer) return argument.number;
  if (!is_known(tensor) || tensor.buffer->size != size_of(tensor.type)) return std::nullopt;
  return static_cast<float>(number_at(tensor.buffer->data, tensor.type, 0));
}

// Brings the operands of one op into one sweep.
class Joining {
 public:
  Joining(Planner& planner, std::span<Argument> arguments)
      : planner_(planner), arguments_(arguments) {
    for (const Argument& argument : arguments) shape_ = broadcast(shape_, argument.tensor.shape);
    for (Argument& argument : arguments) {
      argument.number = number_of(argument);
      argument.tensor = argument.number ? Tensor() : expanded(std::move(argument.tensor), shape_);
    }
    if (!join_newest()) start(dense_tensor(Element::fp32, shape_, best_order()));
  }

  // Starts a sweep in the order of `to`.
  Joining(Planner& planner, Argument& argument, const Tensor& to)
      : planner_(planner), arguments_(&argument, 1), shape_(to.shape) {
    start(dense_tensor(Element::fp32, shape_, order_of(to)));
  }

  std::uint8_t term_of(std::size_t index) {
    const Argument& argument = arguments_[index];
    if (argument.number) return fusion->add({.kind = Kind::number, .number = *argument.number});
    if (is_inside(argument)) return static_cast<std::uint8_t>(argument.tensor.buffer->term);
    return fusion->add(
        {.kind = Kind::load, .plane = fusion->add_plane(std::move(planes_.at(index)))});
  }

  std::shared_ptr<Fusion> fusion;
  Tensor layout;

 private:
  [[nodiscard]] bool is_inside(const Argument& argument) const {
    const Tensor& tensor = argument.tensor;
    return is_lazy(tensor) && tensor.buffer->fusion == fusion &&
           order_of(tensor) == order_of(layout);
  }

  // The newest has the operands that are most likely to be in the cache.
  bool join_newest() {
    for (const Argument& argument : arguments_) {
      if (!is_lazy(argument.tensor) ||
          (fusion && fusion->age > argument.tensor.buffer->fusion->age))
        continue;
      fusion = argument.tensor.buffer->fusion;
      layout = argument.tensor;
    }
    const std::shared_ptr<Buffer> joined = std::move(layout.buffer);
    return fusion && fusion->has_room() && align_others() && joined->fusion;
  }

  // That of the operand with the most numbers.
  [[nodiscard]] Order best_order() const {
    const auto repeats = [](const Argument& argument) {
      const Tensor& tensor = argument.tensor;
      std::size_t count = 1;
      for (std::size_t i = 0; i < tensor.rank(); ++i)
        count *= tensor.strides[i] == 0 ? tensor.shape[i] : 1;
      return std::pair(argument.number.has_value(), count);
    };
    const Argument& best = *std::ranges::min_element(arguments_, {}, repeats);
    return best.number ? row_major(shape_.size()) : order_of(best.tensor);
  }

  void start(Tensor dense) {
    layout = std::move(dense);
    fusion = new_fusion({.sizes = permuted(layout, order_of(layout)).shape});
    align_others();
  }

  bool align_others() {
    for (std::size_t i = 0; i < arguments_.size(); ++i) {
      if (arguments_[i].number || is_inside(arguments_[i])) continue;
      Tensor& tensor = arguments_[i].tensor;
      if (crosses(tensor, layout))
        tensor = arranged(planner_, tensor, tensor.type, order_of(layout));
      if (tensor.buffer->fusion) finish(planner_, tensor.buffer->fusion);
      auto plane = aligned(tensor, layout, *fusion);
      if (!plane) return false;
      planes_.at(i) = std::move(*plane);
    }
    return true;
  }

  Planner& planner_;
  std::span<Argument> arguments_;
  Shape shape_;
  std::array<Tensor, 3> planes_;
};

// Each store follows the term that it stores, and roundings that nothing needs are left out.
Few<Term, 24> final_terms(Fusion& fusion) {
  for (Fusion::Store& store : fusion.stores) {
    const Term& term = fusion.terms[store.term];
    if (term.kind != Kind::apply || term.operation != Operation::round) continue;
    const bool is_window = store.plane == kWindowPlane;
    if (!is_window) fusion.may_skip.reset(store.term);
    // A store in bf16 rounds by itself.
    if (!is_window && fusion.tensors[store.plane - kFirstTensorPlane].type == Element::bf16)
      store.term = term.operands[0];
  }
  Few<Term, 24> terms;
  std::array<std::uint8_t, kernels::kMostTerms> places = {};
  for (std::size_t i = 0; i < fusion.terms.size(); ++i) {
    Term term = fusion.terms[i];
    for (std::uint8_t& operand : term.operands) operand = places[operand];
    places[i] = fusion.may_skip[i] ? term.operands[0] : static_cast<std::uint8_t>(terms.size());
    if (!fusion.may_skip[i]) terms.push_back(term);
    for (const auto [stored, plane] : fusion.stores) {
      if (stored != i) continue;
      terms.push_back({.kind = Kind::store,
                       .operands = {places[i], places[i], places[i]},
                       .plane = static_cast<std::uint8_t>(plane)});
    }
  }
  return terms;
}

Sweep sweep_of(Planner& planner, Fusion& fusion, const Grid& grid, const kernels::Plane& window) {
  const Few<Term, 24> terms = final_terms(fusion);
  return {planner, {terms.data(), terms.size()}, fusion.tensors, grid, fusion.source.pitch, window};
}

}  // namespace

Tensor from_source(Source source, const Shape& shape, const Order& order) {
  const auto fusion = new_fusion(std::move(source));
  const std::size_t term = fusion->add({.kind = Kind::load, .plane = kBlockPlane});
  return result_of(fusion, term, dense_tensor(Element::fp32, shape, order), Element::fp32);
}

Tensor apply(Planner& planner, Operation operation, Argument a, Argument b, Argument c) {
  std::array<Argument, 3> arguments = {std::move(a), std::move(b), std::move(c)};
  const auto count = static_cast<std::size_t>(std::ranges::count_if(
      arguments, [](const Argument& each) { return each.number || each.tensor.buffer; }));
  Joining joining(planner, std::span(arguments).first(count));
  Term term = {.operation = operation};
  for (std::size_t i = 0; i < term.operands.size(); ++i) {
    term.operands.at(i) = i < count ? joining.term_of(i) : term.operands[0];
    if (decides(operation)) joining.fusion->may_skip.reset(term.operands.at(i));
  }
  return result_of(joining.fusion, joining.fusion->add(term), std::move(joining.layout),
                   Element::fp32);
}

Tensor retyped(Planner& planner, Tensor tensor, Element type, bool rounds) {
  if (tensor.type == type) return tensor;
  const bool casts_input = type == Element::bf16 && tensor.type == Element::fp32 &&
                           tensor.buffer->input != nullptr && is_whole(tensor);
  std::shared_ptr<Buffer> input = casts_input ? tensor.buffer : nullptr;
  Argument argument(std::move(tensor));
  Joining joining(planner, {&argument, 1});
  Fusion& fusion = *joining.fusion;
  std::uint8_t term = joining.term_of(0);
  if (type == Element::bf16) {
    term = fusion.add({.operation = Operation::round, .operands = {term, term, term}});
    fusion.may_skip[term] = !rounds;
  }
  Tensor result = result_of(joining.fusion, term, std::move(joining.layout), type);
  result.buffer->uncast = std::move(input);
  return result;
}

Tensor uncast(Tensor tensor) {
  if (!tensor.buffer->uncast) return tensor;
  tensor.buffer = std::shared_ptr(tensor.buffer->uncast);
  tensor.type = Element::fp32;
  return tensor;
}

bool stores_in_its_sweep(const Tensor& from, const Tensor& to) {
  if (!is_lazy(from) || !from.buffer->fusion->has_room()) return false;
  const auto plane = aligned(to, from, *from.buffer->fusion);
  if (!plane) return false;
  const Grid grid(plane->shape, {&*plane, 1},
                  static_cast<bool>(from.buffer->fusion->source.produce));
  return grid.sizes[0] == 1 || grid.stride(0, 0) == 1;
}

void store(Planner& planner, Tensor from, const Tensor& to) {
  const bool is_fused = stores_in_its_sweep(from, to);
  Argument argument(std::move(from));
  Joining joining = is_fused ? Joining(planner, {&argument, 1}) : Joining(planner, argument, to);
  Fusion& fusion = *joining.fusion;
  const std::size_t term = joining.term_of(0);
  const auto plane = aligned(to, joining.layout, fusion);
  if (!plane) throw std::logic_error("a sweep cannot reach the tensor that it is to store");
  fusion.stores.push_back({.term = term, .plane = fusion.add_plane(*plane)});
  argument = {};
  finish(planner, std::move(joining.fusion));
}

void finish(Planner& planner,
            std::shared_ptr<Fusion> fusion) {  // NOLINT(performance-unnecessary-value-param):
                                               // it outlives its buffers' hold.
  Source& source = fusion->source;
  for (const auto& [result, type] : fusion->results) {
    Tensor stored = dense_tensor(type, source.sizes, row_major(source.sizes.size()));
    stored.buffer = result.lock();
    if (!stored.buffer) continue;
    stored.buffer->fusion.reset();
    planner.give_memory(*stored.buffer);
    fusion->stores.push_back({.term = stored.buffer->term, .plane = fusion->add_plane(stored)});
  }
  if (const std::size_t count = count_of(source.sizes); count > 0) {
    const Grid grid(source.sizes, fusion->tensors, static_cast<bool>(source.produce));
    Sweep sweep = sweep_of(planner, *fusion, grid, {});
    if (source.produce) {
      planner.launch(source.tasks, [sweep = std::move(sweep), produce = std::move(source.produce)](
                                       std::size_t task) { produce(task, {.sweep = sweep}); });
    } else {
      const Blocks blocks(count / grid.sizes[0], grid.sizes[0]);
      planner.launch(blocks.tasks(), [sweep = std::move(sweep), blocks](std::size_t task) {
        sweep(blocks.at(task), {});
      });
    }
  }
  *fusion = {};
}

std::optional<RowStream> as_stream(Planner& planner, Tensor& rows, Element type,
                                   std::size_t pitch) {
  if (!is_lazy(rows) || rows.buffer.use_count() > 1) return std::nullopt;
  const std::shared_ptr<Fusion> fusion = rows.buffer->fusion;
  Source& source = fusion->source;
  if (!source.produce_rows || !fusion->has_room() || fusion->results.size() > 1 ||
      count_of(rows.shape) == 0 || source.sizes.back() != rows.shape.back() ||
      !is_dense(rows, row_major(rows.rank()))) {
    return std::nullopt;
  }
  std::size_t term = rows.buffer->term;
  if (type == Element::bf16 && rows.type == type) term = fusion->terms[term].operands[0];
  fusion->stores.push_back({.term = term, .plane = kWindowPlane});
  Sweep sweep = sweep_of(planner, *fusion, Grid(source.sizes, fusion->tensors, true),
                         {.storage = storage_of(type), .row_stride = pitch, .column_stride = 1});
  RowStream stream = {.period = source.period, .reads = std::move(source.reads)};
  std::ranges::move(fusion->tensors, std::back_inserter(stream.reads));
  stream.fill = [sweep = std::move(sweep), produce = std::move(source.produce_rows)](
                    std::size_t first, std::size_t count, void* to) {
    produce(first, count, {.sweep = sweep, .window = {.data = to, .row = first}});
  };
  rows.buffer.reset();
  return stream;
}

}  // namespace mezzo::provider
