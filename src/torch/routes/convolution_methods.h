#pragma once

// The kinds of convolution that have a kernel of mezzo's own. Those read and write 16 bits.

#include <ATen/core/Tensor.h>

#include <vector>

namespace mezzo {

struct Geometry {
  std::vector<int64_t> stride;
  std::vector<int64_t> padding;
  std::vector<int64_t> dilation;
  bool transposed = false;
  std::vector<int64_t> output_padding;
  int64_t groups = 1;
};

// All have four dimensions and are dense. The weight is contiguous, and the images share a layout.
struct ConvolutionTensors {
  at::Tensor input;
  at::Tensor weight;
  at::Tensor output;
  bool channels_last;
};

// Each writes one of the three tensors from the other two. In backward `output` is its gradient.
struct ConvolutionMethod {
  bool (*suits)(const at::Tensor& input, const at::Tensor& weight, const Geometry& geometry);
  void (*write_output)(const ConvolutionTensors&, const Geometry&, const at::Tensor& fp32_bias);
  void (*write_input)(const ConvolutionTensors&, const Geometry&);
  void (*write_weight)(const ConvolutionTensors&, const Geometry&);
  bool rounds_weight;  // Otherwise the weight's gradient is written in fp32.
};

// Of the result. As in PyTorch, either operand's layout can ask for the channels last.
at::MemoryFormat layout_of_convolution(const at::Tensor& input, const at::Tensor& weight);

// For a valid convolution in two dimensions. Null if there is none.
const ConvolutionMethod* find_method(const at::Tensor& input, const at::Tensor& weight,
                                     const Geometry& geometry);

}  // namespace mezzo
