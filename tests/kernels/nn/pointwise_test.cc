#include "kernels/nn/pointwise.h"

#include <map>
#include <random>

#include "../oracle.h"
#include "../targets.h"

namespace mezzo::kernels {
namespace {

MEZZO_ON_EVERY_TARGET(Pointwise);

using Kind = Term::Kind;

const std::map<Operation, double (*)(double, double)>& definitions() {
  using enum Operation;
  static const std::map<Operation, double (*)(double, double)> all = {
      {absolute, [](double a, double) { return std::abs(a); }},
      {floor, [](double a, double) { return std::floor(a); }},
      {ceiling, [](double a, double) { return std::ceil(a); }},
      {is_nan, [](double a, double) { return std::isnan(a) ? 1.0 : 0.0; }},
      {square_root, [](double a, double) { return std::sqrt(a); }},
      {exp, [](double a, double) { return std::exp(a); }},
      {log, [](double a, double) { return std::log(a); }},
      {erf, [](double a, double) { return std::erf(a); }},
      {sigmoid, [](double a, double) { return 1 / (1 + std::exp(-a)); }},
      {tanh, [](double a, double) { return std::tanh(a); }},
      {sine, [](double a, double) { return std::sin(a); }},
      {cosine, [](double a, double) { return std::cos(a); }},
      {softplus, [](double a, double) { return a > 50 ? a : std::log1p(std::exp(a)); }},
      {add, [](double a, double b) { return a + b; }},
      {subtract, [](double a, double b) { return a - b; }},
      {multiply, [](double a, double b) { return a * b; }},
      {divide, [](double a, double b) { return a / b; }},
      {power, [](double a, double b) { return std::pow(a, b); }},
      {max, [](double a, double b) { return a < b || std::isnan(b) ? b : a; }},
      {min, [](double a, double b) { return a > b || std::isnan(b) ? b : a; }},
      {leaky_relu, [](double a, double b) { return a < 0 ? a * b : a; }},
      {equal, [](double a, double b) { return a == b ? 1.0 : 0.0; }},
      {less, [](double a, double b) { return a < b ? 1.0 : 0.0; }},
      {less_or_equal, [](double a, double b) { return a <= b ? 1.0 : 0.0; }},
      {select, [](double a, double b) { return a != 0 ? b : a; }},
  };
  return all;
}

bool is_close(float actual, float expected) {
  if (std::isnan(expected)) return std::isnan(actual);
  if (std::isinf(expected)) return actual == expected;
  return std::abs(actual - expected) <= (1e-6F * std::abs(expected)) + 1e-37F;
}

Term load(std::uint8_t plane) { return {.kind = Kind::load, .plane = plane}; }
Term store(std::uint8_t term, std::uint8_t plane) {
  return {.kind = Kind::store, .operands = {term, term, term}, .plane = plane};
}
Term apply(Operation operation, std::uint8_t a, std::uint8_t b, std::uint8_t c) {
  return {.operation = operation, .operands = {a, b, c}};
}

TEST_P(Pointwise, EachOperationFollowsItsDefinitionAlsoAtTheEdges) {
  std::vector<float> a = {0,   kNan, kInfinity, -kInfinity, 1e-20F, 88.5F,
                          -80, 100,  -100,      3e38F,      -3e38F};
  for (int i = -600; i <= 600; ++i) a.push_back(static_cast<float>(i) / 97);
  std::vector<float> actual(a.size());
  const std::array<Plane, 3> planes = {{{.column_stride = 1}, {}, {.column_stride = 1}}};
  for (const auto& [operation, definition] : definitions()) {
    for (float b : {-1.5F, 0.0F, 2.0F, 3.0F, kNan}) {
      for (const Term& second : {load(1), Term{.kind = Kind::number, .number = b}}) {
        const Formula formula(std::array{load(0), second, apply(operation, 0, 1, 0), store(2, 2)},
                              planes);
        formula.evaluate(std::array<void*, 3>{a.data(), &b, actual.data()}, 1, a.size());
        for (size_t i = 0; i < a.size(); ++i) {
          ASSERT_PRED2(is_close, actual[i], static_cast<float>(definition(a[i], b)))
              << "operation " << static_cast<int>(operation) << " of " << a[i] << " and " << b;
        }
      }
    }
  }
}

// On small whole numbers, merged instructions must give exactly what the terms say.
TEST_P(Pointwise, RandomFormulasShareAndReuseTheirResults) {
  using enum Operation;
  constexpr std::array kOperations = {add, subtract, multiply, max, min, less, select, absolute};
  std::mt19937 random(5);
  for (int trial = 0; trial < 2000; ++trial) {
    std::array<float, 4> cells = {3, -2};
    std::vector<Term> terms = {load(0),
                               load(1),
                               {.kind = Kind::number, .number = 2},
                               {.kind = Kind::number, .number = -1}};
    std::vector<double> values = {3, -2, 2, -1};
    const auto any = [&] {
      return static_cast<std::uint8_t>(random() % 2 == 0 ? values.size() - 1
                                                         : random() % values.size());
    };
    while (terms.size() < 10) {
      const Operation operation = kOperations.at(random() % kOperations.size());
      const auto [a, b, c] = terms.emplace_back(apply(operation, any(), any(), any())).operands;
      const double chosen = values[values[a] != 0 ? b : c];
      values.push_back(operation == select ? chosen
                                           : definitions().at(operation)(values[a], values[b]));
    }
    const std::array stored = {any(), any()};
    terms.insert(terms.end(), {store(stored[0], 2), store(stored[1], 3)});
    Formula(terms, std::vector<Plane>(4, {.column_stride = 1}))
        .evaluate(std::array<void*, 4>{cells.data(), &cells[1], &cells[2], &cells[3]}, 1, 1);
    ASSERT_EQ(cells[2], values[stored[0]]) << trial;
    ASSERT_EQ(cells[3], values[stored[1]]) << trial;
  }
}

// mask ? (x * scale, rounded) + x : x, with x transposed, and a mask for each row.
TEST_P(Pointwise, AFormulaReadsAnyStridesAndWritesOnlyItsColumns) {
  const std::array terms = {load(0),
                            load(1),
                            load(2),
                            apply(Operation::multiply, 0, 1, 0),
                            apply(Operation::round, 3, 3, 3),
                            apply(Operation::add, 4, 0, 4),
                            apply(Operation::select, 2, 5, 0),
                            store(6, 3)};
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
        {{.row_stride = 1, .column_stride = rows},
         {.storage = Storage::bf16, .column_stride = 1},
         {.storage = Storage::boolean, .row_stride = 1},
         {.storage = Storage::bf16, .row_stride = pitch, .column_stride = 1}}};
    Formula(terms, planes)
        .evaluate(std::array<void*, 4>{xs.data(), scales.data(), mask.data(), actual.data()}, rows,
                  columns);
    ASSERT_EQ(actual, expected) << rows << " x " << columns;
  }
}

}  // namespace
}  // namespace mezzo::kernels
