#pragma once

#include <cstdint>

#include "mezzo/onnx.h"

namespace mezzo::cli {

// Shows progress on stderr. On a terminal it redraws one line, and erases it when it is destroyed.
// Elsewhere it writes one plain line for each run.
class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void show(const onnx::Progress& progress);

 private:
  bool in_place_;
  bool drawn_ = false;
  std::int64_t last_run_ = 0;
};

}  // namespace mezzo::cli
