#pragma once

// Gives a model's weights the types that a level and a policy ask for.

#include <span>
#include <string>
#include <vector>

#include "mezzo/options.h"
#include "torch/step/parameter.h"

namespace mezzo {

// One place where a model holds a parameter. A tied parameter has several.
struct ParameterUse {
  std::shared_ptr<Parameter> parameter;
  std::vector<std::string> classes;  // The owning module's class, then its bases.
  std::string path;
  bool sparse = false;  // Its gradients are.
};

// Throws InputError, naming the option that is out of range.
void validate(const Options& options);

// Throws InputError if a finite value would become infinite in fp16.
void require_fp16_range(const at::Tensor& values, const std::string& path);

// Converts all the weights, one at a time, or throws InputError and converts none.
void convert_weights(std::span<const ParameterUse> uses, const Options& options);

}  // namespace mezzo
