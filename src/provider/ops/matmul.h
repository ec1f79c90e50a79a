#pragma once

#include "provider/ops/product.h"

namespace mezzo::provider {

// The right operand of many products.
struct Weight {
  explicit Weight(const Tensor& matrix);

  Shape shape;
  Packed packed;
};

// As numpy's matmul. An operand in fp32 may be rounded to bf16. The source refers to `host` and
// `right`.
Source matmul(const Host& host, const Tensor& left, const Weight& right);
Source matmul(const Host& host, const Tensor& left, const Tensor& right);

}  // namespace mezzo::provider
