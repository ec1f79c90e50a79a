#pragma once

// What mezzo.diagnose found, as a page.

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "mezzo/dtype.h"
#include "report/html/page.h"

namespace mezzo::report {

struct ErrorSource {
  std::string module;
  std::string op;
  std::string pass;
  double share = 0;
};

struct TensorHistogram {
  std::string module;
  std::string what;
  Dtype dtype = Dtype::fp32;
  double largest = 0;
  int lowest_exponent = 0;
  std::vector<std::int64_t> counts;  // For each power of two from there up.
};

struct DiagnosisPage {
  std::string model;
  std::string setting;
  Dtype format = Dtype::fp16;
  Tone tone = Tone::plain;
  std::string verdict;
  std::vector<std::string> notes;
  std::vector<std::array<std::string, 5>> findings;  // Module, op, pass, kind and detail.
  std::string policy;
  std::vector<ErrorSource> sources;
  std::vector<TensorHistogram> values;
  std::vector<TensorHistogram> gradients;  // Times the loss scale.
};

std::string to_html(const DiagnosisPage& diagnosis);

}  // namespace mezzo::report
