#pragma once

// Gives a model's weights the types that a level and a policy ask for.

#include <span>
#include <string>
#include <vector>

#include "mezzo/options.h"
#include "torch/step/retyping.h"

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

// Throws InputError before it converts any weight. After another error the caller has to undo.
void convert_weights(std::span<const ParameterUse> uses, const Options& options,
                     Retyping& retyping);

// The way back: fp32 weights with the values of their masters. The `released` ones, whose
// optimizers become plain, also get their true gradients.
void widen_weights(const Parameters& parameters, const Parameters& released, Retyping& retyping);

}  // namespace mezzo
