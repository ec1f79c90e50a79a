#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "onnx/io/model.h"
#include "onnx/rewrite/emulate.h"
#include "tune/data/samples.h"
#include "tune/run/probe.h"

namespace mezzo::onnx {

// An emulated model in ONNX Runtime's CPU provider, as it is written: with no optimisations.
// Throws InputError with the runtime's message.
class Session {
 public:
  // Refers to `sites`.
  Session(const Model& model, const Sites& sites, const std::filesystem::path& library);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  // The outputs in the model's order. A map comes as its keys and its values.
  std::vector<Arrays> run(const Sample& sample, std::span<const Input> inputs, bool sketched);

  // One for each probe, over all runs so far.
  [[nodiscard]] std::vector<Observation>& observations();

  // For each sum, the largest relative error that 16 bits have given it.
  [[nodiscard]] const std::vector<double>& sum_errors() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace mezzo::onnx
