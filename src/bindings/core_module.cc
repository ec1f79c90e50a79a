// mezzo._core: the policy and the page of a diagnosis, without torch.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <algorithm>

#include "bindings/file_errors.h"
#include "core/decision.h"
#include "core/files.h"
#include "core/formats.h"
#include "core/loss_scaler.h"
#include "core/op_table.h"
#include "core/weight_type.h"
#include "report/html/diagnosis_page.h"

namespace py = pybind11;

namespace mezzo {
namespace {

// A decision that can outlive its policy, and whose word it is.
struct Ruling {
  std::string_view op_class;
  std::optional<std::string_view> output;
  std::string reason;
  bool unknown = false;
  bool fixed = false;
  bool stated = false;     // By a rule or a list of the user's.
  bool onnx_only = false;  // That rule or list entry names no ATen op.
};

// The user's entry in a list that gave `decision`, if there is one.
const Listing* listing_behind(const PolicyChanges& changes, const std::string& op,
                              const Decision& decision) {
  std::vector<const Lists*> sections = {&changes.lists};
  for (const auto& [dtype, lists] : changes.format_lists) sections.push_back(&lists);
  for (const Lists* lists : sections) {
    const auto found = lists->find(op);
    if (found != lists->end() && found->second.reason == decision.reason) return &found->second;
  }
  return nullptr;
}

Ruling decide(const Policy& policy, std::string_view name, Dtype dtype, std::string_view scope,
              const std::map<std::string, ArgumentValue, std::less<>>& arguments) {
  const std::string op = canonical_op_name(name);
  const OpPolicy op_policy(policy, op, dtype);
  const Decision decision = op_policy.decide(scope, [&](std::string_view argument) {
    const auto found = arguments.find(argument);
    return found == arguments.end() ? std::nullopt : std::optional(found->second);
  });
  const KnownOp* known = find_op(op);
  Ruling ruling = {.op_class = kClassNames.at(static_cast<size_t>(decision.op_class)),
                   .reason = as_clause(decision.reason),
                   .unknown = decision.unknown,
                   .fixed = known != nullptr && known->fixed};
  if (decision.output) ruling.output = kWidthNames.at(static_cast<size_t>(*decision.output));

  const auto is_aten = [](std::string_view each) { return each.starts_with("aten::"); };
  const auto rule = std::ranges::find(op_policy.rules(), decision.reason, &Rule::reason);
  if (rule != op_policy.rules().end()) {
    ruling.stated = true;
    ruling.onnx_only = std::ranges::none_of(known_ops(), [&](const KnownOp& each) {
      return is_aten(each.name) && rule_names_op(**rule, each.name);
    });
  } else if (const Listing* listing = listing_behind(*policy.changes(), op, decision)) {
    ruling.stated = true;
    ruling.onnx_only = std::ranges::none_of(ops_named(listing->written), is_aten);
  }
  return ruling;
}

void bind_policy(py::module_& module) {
  py::class_<Ruling>(module, "Ruling")
      .def_readonly("op_class", &Ruling::op_class)
      .def_readonly("output", &Ruling::output)
      .def_readonly("reason", &Ruling::reason)
      .def_readonly("unknown", &Ruling::unknown)
      .def_readonly("fixed", &Ruling::fixed)
      .def_readonly("stated", &Ruling::stated)
      .def_readonly("onnx_only", &Ruling::onnx_only);
  py::class_<Policy>(module, "Policy")
      .def(py::init([](std::string_view toml) {
        return Policy(std::make_shared<const PolicyChanges>(read_policy(toml, "")));
      }))
      .def_static("load", &Policy::load)
      .def("save", &Policy::save)
      .def("explain", &Policy::explain)
      .def("decide", &decide)
      .def("weight_type",
           [](const Policy& policy, Dtype dtype, const std::vector<std::string>& classes,
              std::string_view path, std::int64_t dimensions) {
             return weight_type(policy, dtype, classes, path, dimensions);
           })
      .def_property_readonly("toml", [](const Policy& policy) { return policy.changes()->toml; })
      .def_property_readonly("on_unknown",
                             [](const Policy& policy) {
                               return kOnUnknownNames.at(static_cast<size_t>(on_unknown(policy)));
                             })
      .def_property_readonly("has_scopes", &has_scopes);
  module.def("is_constant", [](const std::vector<std::string>& classes, std::string_view path,
                               const std::vector<std::int64_t>& shape) {
    return is_constant(classes, path, shape);
  });
  module.def("known_ops", [] {
    std::map<std::string, std::string> families;
    for (const KnownOp& op : known_ops()) families[op.name] = op.family;
    return families;
  });
}

void bind_loss_scale(py::module_& module) {
  py::class_<LossScale>(module, "LossScale")
      .def(py::init())
      .def_readwrite("init_scale", &LossScale::init_scale)
      .def_readwrite("growth_factor", &LossScale::growth_factor)
      .def_readwrite("backoff_factor", &LossScale::backoff_factor)
      .def_readwrite("growth_interval", &LossScale::growth_interval)
      .def_readwrite("min_scale", &LossScale::min_scale)
      .def_readwrite("max_scale", &LossScale::max_scale)
      .def_readwrite("patience", &LossScale::patience)
      .def("validate", [](const LossScale& settings) { validate(settings); });
}

void bind_diagnosis_page(py::module_& module) {
  using report::DiagnosisPage;
  using report::ErrorSource;
  using report::TensorHistogram;
  using Text = std::string;
  py::enum_<report::Tone>(module, "Tone")
      .value("good", report::Tone::good)
      .value("caution", report::Tone::caution)
      .value("bad", report::Tone::bad);
  py::class_<ErrorSource>(module, "ErrorSource").def(py::init<Text, Text, Text, double>());
  py::class_<TensorHistogram>(module, "TensorHistogram")
      .def(py::init<Text, Text, Dtype, double, int, std::vector<std::int64_t>>());
  py::class_<DiagnosisPage>(module, "DiagnosisPage")
      .def(py::init<Text, Text, Dtype, report::Tone, Text, std::vector<Text>,
                    std::vector<std::array<Text, 5>>, Text, std::vector<ErrorSource>,
                    std::vector<TensorHistogram>, std::vector<TensorHistogram>>())
      .def("save", [](const DiagnosisPage& page, const std::filesystem::path& path) {
        write_file_atomically(path, to_html(page));
      });
}

}  // namespace
}  // namespace mezzo

PYBIND11_MODULE(_core, module) {
  using mezzo::Dtype;
  py::register_local_exception_translator(&mezzo::translate_file_errors);
  py::enum_<Dtype> dtypes(module, "Dtype");
  for (const Dtype dtype : mezzo::kDtypes) dtypes.value(mezzo::traits_of(dtype).name, dtype);
  dtypes.def_property_readonly("bytes", &mezzo::size_of)
      .def_property_readonly("has_narrow_range", &mezzo::has_narrow_range)
      .def_property_readonly("onnx_type", [](Dtype d) { return mezzo::traits_of(d).onnx_type; });
  module.def("parse_dtype", &mezzo::parse_dtype);
  module.def("require_16_bits", &mezzo::require_16_bits);
  mezzo::bind_policy(module);
  mezzo::bind_loss_scale(module);
  mezzo::bind_diagnosis_page(module);
}
