#include "torch/cast/value_facts.h"

#include <ATen/core/function_schema.h>

#include <algorithm>
#include <initializer_list>

namespace mezzo {
namespace {

using Names = std::initializer_list<std::string_view>;

struct NumberRow {
  Meaning meaning;
  Names ops;
  Names arguments;
};

// NOLINTBEGIN(modernize-use-designated-initializers)
const std::initializer_list<NumberRow> kNumbers = {
    {Meaning::fill,
     {"masked_fill", "index_fill", "fill", "scatter", "pad", "constant_pad_nd", "threshold"},
     {"value"}},
    {Meaning::fill, {"fill_diagonal", "full", "full_like", "new_full"}, {"fill_value"}},
    {Meaning::fill, {"index_put"}, {"values"}},
    {Meaning::fill, {"scalar_tensor"}, {"s"}},
    {Meaning::fill, {"where"}, {"self", "other"}},
    {Meaning::fill, {"nan_to_num"}, {"nan", "posinf", "neginf"}},
    {Meaning::lower_bound, {"clamp", "clip", "clamp_min", "hardtanh"}, {"min", "min_val"}},
    {Meaning::upper_bound, {"clamp", "clip", "clamp_max", "hardtanh"}, {"max", "max_val"}},
    {Meaning::lower_bound, {"maximum", "max", "fmax"}, {"self", "other"}},
    {Meaning::upper_bound, {"minimum", "min", "fmin"}, {"self", "other"}},
    {Meaning::term, {"add", "sub", "subtract", "rsub"}, {"other"}},
    {Meaning::factor, {"mul", "multiply", "div", "divide", "true_divide"}, {"other"}},
    {Meaning::factor, {"outer", "ger"}, {"vec2"}},
    {Meaning::margin, {"logit", "special_logit"}, {"eps"}},
};

enum class Form : std::uint8_t { any, functional, in_place };

struct KindRow {
  Kind kind;
  Form form;
  Names ops;
};

const std::initializer_list<KindRow> kKinds = {
    {Kind::sum, Form::any, {"add"}},
    {Kind::difference, Form::any, {"sub", "subtract"}},
    {Kind::product, Form::functional, {"mul", "multiply"}},
    {Kind::interpolation, Form::functional, {"lerp"}},
    {Kind::sum_with_product, Form::any, {"addmm", "baddbmm", "addbmm"}},
    {Kind::softmax, Form::functional, {"softmax", "special_softmax"}},
    {Kind::gated_cell, Form::functional, {"lstm_cell", "gru_cell"}},
    {Kind::wave, Form::any, {"sin", "cos"}},
    {Kind::running_sum, Form::functional, {"cumsum"}},
    {Kind::draw_in_place, Form::in_place, {"uniform", "exponential"}},
    {Kind::steps, Form::functional, {"arange", "range", "linspace", "logspace"}},
    {Kind::steps,
     Form::functional,
     {"bartlett_window", "blackman_window", "hamming_window", "hann_window", "kaiser_window",
      "fft_fftfreq", "fft_rfftfreq"}},
    {Kind::constant, Form::functional, {"full", "full_like", "new_full", "scalar_tensor"}},
    {Kind::constant, Form::in_place, {"zero"}},
    {Kind::draw, Form::functional, {"rand", "rand_like"}},
    {Kind::conversion, Form::functional, {"_to_copy"}},
    {Kind::copy, Form::in_place, {"copy"}},
    {Kind::sparse_sum, Form::functional, {"_coalesce", "_to_dense"}},
};
// NOLINTEND(modernize-use-designated-initializers)

const Names kFamiliesThatPassHints = {"arithmetic", "indexing", "movement", "exp",
                                      "log",        "pow",      "round"};
const Names kFamiliesThatBearRounding = {"matmul", "conv", "dropout"};
const Names kFamiliesThatBearBf16 = {"mean", "sum"};

bool contains(Names names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

bool has_form(const c10::FunctionSchema& schema, Form form) {
  if (form == Form::in_place) return schema.name().ends_with('_');
  return form == Form::any || !schema.is_mutable();
}

}  // namespace

ValueFacts value_facts_about(const c10::FunctionSchema& schema, std::string_view name,
                             std::string_view family) {
  constexpr std::string_view kAten = "aten::";
  if (!name.starts_with(kAten)) return {};
  name.remove_prefix(kAten.size());
  ValueFacts facts;
  if (family == "dropout" && !schema.is_mutable()) facts.kind = Kind::dropout;
  for (const KindRow& row : kKinds) {
    if (contains(row.ops, name) && has_form(schema, row.form)) facts.kind = row.kind;
  }
  for (const NumberRow& row : kNumbers) {
    for (size_t i = 0; contains(row.ops, name) && i < schema.arguments().size(); ++i) {
      if (contains(row.arguments, schema.arguments()[i].name())) {
        facts.numbers.push_back({.index = i, .meaning = row.meaning});
      }
    }
  }
  facts.passes_hints = contains(kFamiliesThatPassHints, family) && facts.kind != Kind::wave;
  facts.bears_rounding = !schema.is_mutable() && (facts.kind == Kind::conversion ||
                                                  contains(kFamiliesThatBearRounding, family));
  facts.bears_bf16 = !schema.is_mutable() && contains(kFamiliesThatBearBf16, family);
  return facts;
}

}  // namespace mezzo
