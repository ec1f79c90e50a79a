#include "provider/ops/matmul.h"

#include <algorithm>
#include <array>
#include <format>
#include <numeric>

#include "kernels/gemm/packed.h"
#include "mezzo/error.h"
#include "provider/ops/op.h"
#include "provider/ops/product.h"

namespace mezzo::provider {
namespace {

using kernels::Matrices;
using Do = kernels::Operation;

// Up to this many rows, packing would cost as much as the product.
constexpr std::size_t kMostGemvRows = 4;

Shape batch_of(const Tensor& matrices) { return part_of(matrices.shape, 0, matrices.rank() - 2); }

Shape joined(Shape shape, const Shape& more) {
  shape.insert(shape.end(), more.begin(), more.end());
  return shape;
}

// Reads the right operand where it lies.
struct Gemv {
  Product product;
  std::size_t depth;
  Address left;
  Offsets rows;
  Address right;
  Offsets matrices;
  Matrices layout;

  void operator()(const Block& part, const Sink& sink) const {
    kernels::Scratch scratch;
    const std::size_t count = part.rows * part.columns;
    float* sums = scratch.floats(count + (part.rows * product.run_length / 2));
    auto* gathered = reinterpret_cast<std::uint16_t*>(sums + count);
    if (product.stream) product.stream->fill(part.row, part.rows, gathered);
    for (std::size_t i = 0; i < part.rows && !product.stream; ++i) {
      std::copy_n(left.get<std::uint16_t>() + rows.at(part.row + i), depth,
                  gathered + (i * product.run_length));
    }
    Matrices matrix = layout;
    matrix.data = right.get();
    kernels::multiply({.rows = part.rows,
                       .columns = part.columns,
                       .depth = depth,
                       .left = {.data = gathered,
                                .dtype = Dtype::bf16,
                                .row_stride = product.run_length,
                                .column_stride = 1},
                       .right = matrix.advanced(matrices.at(part.row / product.period)),
                       .result = {.data = sums}},
                      {});
    sink({.row = part.row, .rows = part.rows, .columns = part.columns, .data = sums});
  }
};

Source gemv(Planner& planner, Product product, const Tensor& right) {
  const std::size_t rank = right.rank();
  const std::size_t columns = right.shape[rank - 1];
  const std::size_t stretch =
      product.stream ? std::gcd(product.period, product.stream->period) : product.period;
  const std::size_t matrices = count_of(product.sizes) / columns / stretch;
  Source source = {.sizes = product.sizes, .pitch = columns, .period = stretch};
  if (product.stream) source.reads = std::move(product.stream->reads);
  const Tensor& left = source.reads.emplace_back(std::move(product.rows));
  const Address first = product.stream ? Address() : planner.address(left);
  const Gemv kernel = {.product = std::move(product),
                       .depth = right.shape[rank - 2],
                       .left = first,
                       .rows = Offsets(left.shape, left.strides),
                       .right = planner.address(right),
                       .matrices = Offsets(part_of(right.shape, 0, rank - 2), right.strides),
                       .layout = {.dtype = right.dtype(),
                                  .row_stride = right.strides[rank - 2],
                                  .column_stride = columns == 1 ? 1 : right.strides[rank - 1]}};
  const Blocks blocks(matrices, 1,
                      kernels::divide_up(std::size_t{1} << 13, columns * (kernel.depth + 1)));
  source.reads.push_back(right);
  source.tasks = blocks.tasks();
  source.produce_rows = [kernel, columns](std::size_t row, std::size_t rows, const Sink& sink) {
    kernel({.row = row, .rows = rows, .columns = columns}, sink);
  };
  source.produce = [blocks, stretch, produce = source.produce_rows](std::size_t task,
                                                                    const Sink& sink) {
    const Block block = blocks.at(task);
    for (std::size_t i = block.row; i < block.row + block.rows; ++i)
      produce(i * stretch, stretch, sink);
  };
  return source;
}

// In bf16, with the numbers of each row together, and an even count of them.
Tensor as_rows(Planner& planner, Tensor left) {
  const std::size_t depth = left.shape.back();
  if (left.type == Element::bf16 && left.strides.back() == 1 && depth % 2 == 0) return left;
  Margins margins(left.rank());
  margins.after.back() = static_cast<std::int64_t>(depth % 2);
  const Order order = row_major(left.rank());
  return padded(planner, std::move(left), margins, Element::bf16, order);
}

// Both have two axes or more.
Tensor multiply_stacks(Planner& planner, Tensor left, Tensor right, Tensor weight) {
  const Shape batch = broadcast(batch_of(left), batch_of(right));
  const std::size_t rows = left.shape[left.rank() - 2];
  const std::size_t depth = left.shape.back();
  const Shape shape = joined(batch, {rows, right.shape.back()});
  Product product = {.sizes = shape,
                     .run_length = kernels::round_up(depth, 2),
                     .row_size = depth,
                     .period = rows,
                     .is_weight = weight.buffer != nullptr};
  if (count_of(shape) == 0) return from_source({.sizes = shape}, shape, row_major(shape.size()));
  if (!product.is_weight && batch_of(left) == batch)
    product.stream = as_stream(planner, left, Element::bf16, product.run_length);
  if (!product.stream) {
    left = as_rows(planner, std::move(left));
    product.rows = expanded(without_axis(left, left.rank() - 1), joined(batch, {rows}));
    planner.address(product.rows);
  }
  // All the rows that meet one matrix are one product.
  Tensor stack = product.is_weight
                     ? expanded(weight, joined(batch, {weight.shape.back()}))
                     : expanded(uncast(std::move(right)), joined(batch, {depth, shape.back()}));
  for (std::size_t axis = batch.size(); axis-- > 0;) {
    if (batch[axis] != 1 && stack.strides[axis] != 0) break;
    product.period *= batch[axis];
    stack = without_axis(std::move(stack), axis);
  }
  if (!product.is_weight && product.period <= kMostGemvRows) {
    return from_source(gemv(planner, std::move(product), stack), shape, row_major(shape.size()));
  }
  product.right = product.is_weight ? std::move(stack) : packed(planner, stack);
  return from_source(source_of(planner, std::move(product)), shape, row_major(shape.size()));
}

Tensor oriented(Tensor matrices, const Attributes& attributes, std::string_view flag) {
  return attributes.integer(flag) != 0 && matrices.rank() > 1 ? transposed(std::move(matrices))
                                                              : std::move(matrices);
}

Tensor pack_right(Planner& planner, const Attributes& attributes, const Tensor& right) {
  if (right.rank() == 0) throw InputError("it cannot multiply by a scalar");
  return packed(planner,
                right.rank() == 1 ? with_axis(right, 1) : oriented(right, attributes, "transB"));
}

Tensor scaled_product(Call& call) {
  Tensor sums = matmul(call.planner, oriented(call.take(0), call.attributes, "transA"),
                       oriented(call.take(1), call.attributes, "transB"), call.pack(1));
  const float alpha = call.attributes.number("alpha", 1);
  return alpha == 1 ? std::move(sums) : call.apply(Do::multiply, std::move(sums), alpha);
}

void product(Call& call) { call.give(scaled_product(call)); }

void gemm(Call& call) {
  for (const Tensor& operand : std::span(call.inputs.data(), 2)) {
    if (operand.rank() != 2)
      throw InputError("it needs a matrix, but got " + text_of(operand.shape));
  }
  Tensor sums = scaled_product(call);
  const float beta = call.attributes.number("beta", 1);
  if (call.has(2) && beta != 0) {
    sums = adjusted(call, Do::add, std::move(sums),
                    beta == 1 ? call.take(2) : call.apply(Do::multiply, call.take(2), beta));
  }
  call.give(std::move(sums));
}

bool keeps_batch_first(const Attributes& attributes) {
  return attributes.integer("transBatchA") == 0 && attributes.integer("transBatchB") == 0;
}

}  // namespace

// A vector is a row on the left and a column on the right, and that axis is not in the result.
Tensor matmul(Planner& planner, Tensor left, Tensor right, Tensor weight) {
  if (left.rank() == 0 || right.rank() == 0 ||
      left.shape.back() != right.shape[std::max<std::size_t>(right.rank(), 2) - 2]) {
    throw InputError(std::format("the shapes {} and {} cannot be multiplied", text_of(left.shape),
                                 text_of(right.shape)));
  }
  const bool is_row = left.rank() == 1;
  const bool is_column = right.rank() == 1;
  Tensor sums = multiply_stacks(planner, is_row ? with_axis(std::move(left), 0) : std::move(left),
                                is_column ? with_axis(std::move(right), 1) : std::move(right),
                                std::move(weight));
  const std::size_t rank = sums.rank();
  if (is_column) sums = without_axis(std::move(sums), rank - 1);
  return is_row ? without_axis(std::move(sums), rank - 2) : std::move(sums);
}

std::span<const Op> matmul_ops() {
  static constexpr auto kOps = std::to_array<Op>({
      {"Gemm", "fwf", gemm, Role::multiplies, "f-", nullptr, pack_right},
      {"MatMul", "fw", product, Role::multiplies, "f-", nullptr, pack_right},
      {"com.microsoft::FusedMatMul", "fw", product, Role::multiplies, "f-", keeps_batch_first,
       pack_right},
  });
  return kOps;
}

}  // namespace mezzo::provider
