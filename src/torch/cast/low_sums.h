#pragma once

#include <ATen/Context.h>

#include <mutex>

namespace mezzo {

// While one exists, cuBLAS sums fp16 products in fp16. torch has one switch for the whole process,
// so the last thread to leave puts back what the first one found.
class LowSums {
 public:
  LowSums() {
    const std::scoped_lock lock(mutex_);
    if (users_++ == 0) before_ = at::globalContext().allowFP16AccumulationCuBLAS();
    at::globalContext().setAllowFP16AccumulationCuBLAS(true);
  }
  LowSums(const LowSums&) = delete;
  LowSums& operator=(const LowSums&) = delete;
  ~LowSums() {
    const std::scoped_lock lock(mutex_);
    if (--users_ == 0) at::globalContext().setAllowFP16AccumulationCuBLAS(before_);
  }

 private:
  static inline std::mutex mutex_;
  static inline int users_ = 0;
  static inline bool before_ = false;
};

}  // namespace mezzo
