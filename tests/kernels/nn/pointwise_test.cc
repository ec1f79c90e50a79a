#include "kernels/nn/pointwise.h"

#include <map>
#include <random>

#include "../oracle.h"
#include "../targets.h"

namespace mezzo::kernels {
namespace {

MEZZO_ON_EVERY_TARGET(Pointwise);

std::map<Operation, double (*)(double, double)> definitions() {
  return {
      {Operation::add, [](double a, double b) { return a + b; }},
      {Operation::subtract, [](double a, double b) { return a - b; }},
      {Operation::multiply, [](double a, double b) { return a * b; }},
      {Operation::divide, [](double a, double b) { return a / b; }},
      {Operation::power, [](double a, double b) { return std::pow(a, b); }},
      {Operation::max, [](double a, double b) { return a < b ? b : a; }},
      {Operation::min, [](double a, double b) { return a > b ? b : a; }},
      {Operation::leaky_relu, [](double a, double b) { return a < 0 ? a * b : a; }},
      {Operation::select, [](double a, double b) { return a != 0 ? b : a; }},
      {Operation::is_nan, [](double a, double) { return std::isnan(a) ? 1.0 : 0.0; }},
      {Operation::square_root, [](double a, double) { return std::sqrt(a); }},
      {Operation::erf, [](double a, double) { return std::erf(a); }},
      {Operation::sigmoid, [](double a, double) { return 1 / (1 + std::exp(-a)); }},
      {Operation::tanh, [](double a, double) { return std::tanh(a); }},
  };
}

bool is_close(float actual, float expected) {
  if (std::isnan(expected)) return std::isnan(actual);
  if (std::isinf(expected)) return actual == expected;
  return std::abs(actual - expected) <= (1e-6F * std::abs(expected)) + 1e-37F;
}

TEST_P(Pointwise, EachOperationFollowsItsDefinitionAlsoAtTheEdges) {
  std::vector<float> a = {0, kNan, kInfinity, -kInfinity, 1e-20F, 100, -100, 3e38F, -3e38F};
  for (int i = -600; i <= 600; ++i) a.push_back(static_cast<float>(i) / 97);
  std::vector<float> actual(a.size());
  for (const auto& [operation, definition] : definitions()) {
    Formula formula;
    formula.store(formula.apply(operation, std::array{formula.load(0), formula.load(1)}), 2);
    formula.finish();
    for (float b : {-1.5F, 0.0F, 2.0F, 3.0F}) {
      formula.evaluate(std::array{Plane{.data = a.data(), .column_stride = 1}, Plane{.data = &b},
                                  Plane{.data = actual.data(), .column_stride = 1}},
                       1, a.size());
      for (size_t i = 0; i < a.size(); ++i) {
        ASSERT_PRED2(is_close, actual[i], static_cast<float>(definition(a[i], b)))
            << "operation " << static_cast<int>(operation) << " of " << a[i] << " and " << b;
      }
    }
  }
}

// mask ? (x * scale, rounded) + x : x, with x transposed, and a mask for each row.
TEST_P(Pointwise, AFormulaReadsAnyStridesAndWritesOnlyItsColumns) {
  Formula formula;
  const size_t x = formula.load(0);
  const size_t product = formula.apply(Operation::multiply, std::array{x, formula.load(1)});
  const size_t rounded = formula.apply(Operation::round, std::array{product});
  const size_t sum = formula.apply(Operation::add, std::array{rounded, x});
  formula.store(formula.apply(Operation::select, std::array{formula.load(2), sum, x}), 3);
  formula.finish();
  std::mt19937 random(3);
  for (int trial = 0; trial < 30; ++trial) {
    const size_t rows = 1 + (random() % 20);
    const size_t columns = 1 + (random() % (trial % 2 == 0 ? 600 : 20));
    std::vector<float> xs(rows * columns);
    for (float& value : xs) value = static_cast<float>(random() % 1000);
    Halves scales(columns);
    for (auto& scale : scales) scale = encode(static_cast<double>(random() % 50), Dtype::bf16);
    std::vector<std::uint8_t> mask(rows);
    for (auto& truth : mask) truth = random() % 2;
    const size_t pitch = columns + 1;
    Halves actual(rows * pitch, 7);
    Halves expected = actual;
    for (size_t i = 0; i < xs.size(); ++i) {
      const double scaled = xs[i] * decode(scales[i / rows], Dtype::bf16);
      const double added = mask[i % rows] * decode(encode(scaled, Dtype::bf16), Dtype::bf16);
      expected[(i % rows * pitch) + (i / rows)] = encode(added + xs[i], Dtype::bf16);
    }
    const std::array<Plane, 4> planes = {
        {{.data = xs.data(), .row_stride = 1, .column_stride = rows},
         {.data = scales.data(), .dtype = Dtype::bf16, .column_stride = 1},
         {.data = mask.data(), .is_boolean = true, .row_stride = 1},
         {.data = actual.data(), .dtype = Dtype::bf16, .row_stride = pitch, .column_stride = 1}}};
    formula.evaluate(planes, rows, columns);
    ASSERT_EQ(actual, expected) << rows << " x " << columns;
  }
}

}  // namespace
}  // namespace mezzo::kernels
