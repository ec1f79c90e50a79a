// mezzo._onnx: conversion, without torch. A model is a path, or its bytes.

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <format>
#include <variant>

#include "bindings/file_errors.h"
#include "onnx/plan/targets.h"
#include "onnx/rewrite/restore.h"
#include "provider/contract.h"
#include "report/document.h"
#include "report/printable.h"
#include "tune/data/feeds.h"
#include "tune/jobs.h"
#include "tune/run/plugin.h"

namespace py = pybind11;

namespace mezzo::onnx {
namespace {

namespace fs = std::filesystem;
using Listener = std::function<void(std::int64_t, std::int64_t, std::optional<double>)>;
using Feeds = std::optional<std::vector<Sample>>;

// A message holds names from the model, which may be any bytes, and ends up on a terminal.
py::str text(std::string_view message) { return report::printable(message); }

ModelSource model_source(const py::object& source, const fs::path& weights_folder = {}) {
  if (py::isinstance<py::bytes>(source))
    return {.bytes = source.cast<std::string_view>(), .weights_folder = weights_folder};
  return {.path = source.cast<fs::path>(), .weights_folder = weights_folder};
}

Model open(const py::object& source) { return load_source(model_source(source)); }

SampleSource source_of(const Feeds& feeds) {
  if (!feeds) return {};
  return [&feeds](std::span<const Input> inputs) {
    std::vector<Sample> samples;
    for (const Sample& feed : *feeds) {
      samples.push_back(conform(feed, inputs, std::format("data[{}]", samples.size())));
    }
    return samples;
  };
}

auto unlocked(const auto& work) {
  const py::gil_scoped_release release;
  return work();
}

py::bytes bytes_of(const Model& model) {
  if (!fits_one_file(model))
    throw InputError("the result passes 2 GB, which no ModelProto holds; write it to a file");
  return unlocked([&] { return serialize(model); });
}

template <class Options>
py::class_<Options> bind_options(py::module_& module, const char* name) {
  return py::class_<Options>(module, name)
      .def(py::init())
      .def_readwrite("data", &Options::data)
      .def_readwrite("tolerance", &Options::tolerance)
      .def_readwrite("onnxruntime", &Options::onnxruntime)
      .def_readwrite("metrics", &Options::metrics)
      .def_readwrite("provider", &Options::provider)
      .def("set_target",
           [](Options& options, std::string_view name) {
             options.target = parse_target(name, "target");
           })
      .def("on_progress", [](Options& options, Listener listener) {
        options.progress = [listener = std::move(listener)](const Progress& at) {
          listener(((at.run - 1) * at.samples) + at.sample, at.most_runs * at.samples,
                   at.best_error);
        };
      });
}

void bind_measuring(py::module_& module) {
  py::class_<Array>(module, "Array")
      .def(py::init<std::int32_t, std::vector<std::int64_t>, std::string,
                    std::vector<std::string>>())
      .def_readonly("type", &Array::type)
      .def_readonly("shape", &Array::shape)
      .def_property_readonly("data", [](const Array& array) { return py::bytes(array.bytes); })
      .def_property_readonly("strings", [](const Array& array) {
        return std::vector<py::bytes>(array.strings.begin(), array.strings.end());
      });
  py::class_<Metric>(module, "Metric")
      .def(py::init(&parse_metric))
      .def(py::init([](std::string name, std::string outputs, decltype(Metric::function) function) {
        return Metric{.name = std::move(name),
                      .outputs = std::move(outputs),
                      .function = std::move(function)};
      }));
}

void bind_values(py::module_& module) {
  bind_options<ConvertOptions>(module, "ConvertOptions")
      .def_readwrite("dtype", &ConvertOptions::dtype)
      .def_readwrite("policy", &ConvertOptions::policy)
      .def_readwrite("time_limit", &ConvertOptions::time_limit)
      .def_readwrite("low_io", &ConvertOptions::low_io)
      .def_readwrite("keep_io", &ConvertOptions::keep_io);
  bind_options<VerifyOptions>(module, "VerifyOptions")
      .def_readwrite("shapes", &VerifyOptions::shapes)
      .def_readwrite("values", &VerifyOptions::values);
  py::class_<Report>(module, "Report")
      .def_static("load", &Report::load)
      .def("save", &Report::save)
      .def("passed", &Report::passed)
      .def("summary", &Report::summary)
      .def("policy", [](const Report& report) { return report.policy; })
      .def("json", [](const Report& report) { return report_document(report, "report.json"); })
      .def("warnings", [](const Report& report) {
        py::list warnings;
        for (const std::string& warning : report.warnings) warnings.append(text(warning));
        return warnings;
      });
}

void bind_jobs(py::module_& module) {
  module.def("write_file", &write_file_atomically);
  module.def("convert",
             [](const py::object& source, const ConvertOptions& options, const Feeds& feeds) {
               Model model = open(source);
               Report report = unlocked([&] { return convert(model, options, source_of(feeds)); });
               return std::pair(bytes_of(model), std::move(report));
             });
  module.def("convert_to_file", [](const py::object& source, const std::optional<fs::path>& output,
                                   const ConvertOptions& options, const Feeds& feeds) {
    Model model = open(source);
    return unlocked([&] {
      return convert_to_file(std::move(model), output.value_or(""), options, source_of(feeds));
    });
  });
  module.def("verify", [](const py::object& first, const py::object& second,
                          const VerifyOptions& options, const Feeds& feeds) {
    Model original = open(first);
    Model converted = open(second);
    return unlocked([&] {
      return verify(std::move(original), std::move(converted), options, source_of(feeds));
    });
  });
  module.def("restore", [](const py::object& source, const std::optional<fs::path>& output) {
    Model model = open(source);
    unlocked([&] { output ? restore_to_file(model, *output) : restore(model); });
    return std::pair(output ? py::bytes() : bytes_of(model), Report{.warnings = model.warnings});
  });
}

void bind_provider(py::module_& module) {
  module.attr("PROVIDER_NAME") = kProviderName;
  module.attr("DISABLED_OPTIMIZERS_KEY") = kDisabledOptimizersKey;
  module.attr("UNSAFE_OPTIMIZER") = kUnsafeOptimizer;
  module.attr("WEIGHTS_FOLDER_KEY") = kWeightsFolderKey;
  module.def("blame_options", &blame_options);
  module.def("provider_library", &provider_library);
  module.def("stage", [](const py::object& source, const std::string& weights_folder,
                         const fs::path& folder, const std::string& runtime_version) {
    std::optional<Model> model =
        load_if_bf16(model_source(source, weights_folder), runtime_version);
    if (!model) return std::pair(std::optional<fs::path>(), Report());
    const fs::path staged = unlocked([&] { return stage(*model, folder, runtime_version); });
    return std::pair(std::optional(staged), Report{.warnings = model->warnings});
  });
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature.
void translate_errors(std::exception_ptr pending) {
  try {
    translate_file_errors(std::move(pending));
  } catch (const InputError& error) {
    py::set_error(PyExc_ValueError, text(error.what()));
  } catch (const ToleranceError& error) {
    const py::object type = py::module_::import("mezzo.onnx").attr("ToleranceError");
    py::set_error(type, type(text(error.what()), error.report()));
  }
}

}  // namespace
}  // namespace mezzo::onnx

PYBIND11_MODULE(_onnx, module) {
  py::module_::import("mezzo._core");
  py::register_local_exception_translator(&mezzo::onnx::translate_errors);
  mezzo::onnx::bind_measuring(module);
  mezzo::onnx::bind_values(module);
  mezzo::onnx::bind_jobs(module);
  mezzo::onnx::bind_provider(module);
}
