#pragma once

// The input_N.pb files of ONNX's test_data_set_* folders.

#include <cstddef>
#include <span>
#include <string>

#include "tune/data/samples.h"

namespace mezzo::onnx {

// Adds the contents of input_N.pb to `sample`: as the input that it names if it is a TensorProto,
// or else as the Nth input that has no default. Throws InputError, whose message leaves the naming
// of the file to the caller.
void add_test_input(Sample& sample, const std::string& contents, std::size_t n,
                    std::span<const Input> inputs);

}  // namespace mezzo::onnx
