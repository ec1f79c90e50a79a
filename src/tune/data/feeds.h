#pragma once

// Samples from files, from the caller and from nothing. Each function throws InputError, naming
// the file or the input, what was expected and what came.

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tune/data/samples.h"

namespace mezzo::onnx {

// From an .npz (one sample), a folder of them, a test_data_set_* folder or a folder of those.
// There is at least one, and each conforms.
std::vector<Sample> read_samples(const std::filesystem::path& path, std::span<const Input> inputs);

// Checks names and shapes, and gives each array its input's type where no value is lost by that or
// both types are floating. `origin` starts the error message.
Sample conform(Sample sample, std::span<const Input> inputs, std::string_view origin);

// Of a converted model with these inputs and outputs: that it takes the original's sample, and has
// its outputs.
void require_same_interface(const Sample& sample, std::span<const std::string> original_outputs,
                            std::span<const Input> inputs, std::span<const std::string> outputs,
                            const std::string& model);

// The same every time. `shapes` is keyed by an input's or a dimension's name, `values` by an
// input's.
std::vector<Sample> synthetic_samples(
    std::span<const Input> inputs, const std::map<std::string, std::vector<std::int64_t>>& shapes,
    const std::map<std::string, double>& values);

}  // namespace mezzo::onnx
