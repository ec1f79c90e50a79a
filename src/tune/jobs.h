#pragma once

// <mezzo/onnx.h> for models and samples in memory. If `samples` is set, it stands for the options'
// `data`.

#include <filesystem>

#include "mezzo/onnx.h"
#include "onnx/io/model.h"
#include "tune/run/judge.h"

namespace mezzo::onnx {

// Converts in place. Does not write the report, unless it throws ToleranceError.
Report convert(Model& model, const ConvertOptions& options, SampleSource samples = {});

// Writes the model, if `output` is not empty, and the report, if the options name one.
Report convert_to_file(Model model, const std::filesystem::path& output,
                       const ConvertOptions& options, SampleSource samples = {});

void restore_to_file(Model& model, const std::filesystem::path& output);

Report verify(Model original, Model converted, const VerifyOptions& options,
              SampleSource samples = {});

}  // namespace mezzo::onnx
