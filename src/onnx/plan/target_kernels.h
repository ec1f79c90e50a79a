#pragma once

// The ops for which a target has a 16-bit kernel. Cast, Constant and Shape are taken for granted.
// An op that the runtime expands into others counts if those do.

#include "onnx/graph/words.h"

namespace mezzo::onnx {

// ONNX Runtime's CPU provider has no arithmetic in bf16.
inline constexpr Words kBf16OnCpu =
    "Concat Flatten Gather GatherElements GatherND Identity Reshape Slice Split Squeeze Transpose "
    "Unsqueeze";

// From the source of the WebGPU provider, and from running ONNX's backend models in its release
// 0.4.
inline constexpr Words kFp16OnWebGpu =
    "Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization "
    "CastLike Ceil Clip Concat ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DFT "
    "DepthToSpace Div Einsum Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements "
    "GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GroupNormalization "
    "HardSigmoid HardSwish Identity If InstanceNormalization LayerNormalization LeakyRelu Less "
    "LessOrEqual Log LogSoftmax LpNormalization MatMul Max MaxPool Min Mish Mul Neg PRelu Pad Pow "
    "RMSNormalization Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax "
    "ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize "
    "RotaryEmbedding ScatterElements ScatterND Sigmoid SimplifiedLayerNormalization Sin Sinh Size "
    "Slice Softmax Softplus Split Sqrt Squeeze Sub Swish Tan Tanh ThresholdedRelu Tile TopK "
    "Transpose Trilu Unsqueeze Where com.microsoft::Attention com.microsoft::BiasAdd "
    "com.microsoft::BiasGelu com.microsoft::BiasSplitGelu com.microsoft::FastGelu "
    "com.microsoft::FusedConv com.microsoft::GatherBlockQuantized com.microsoft::Gelu "
    "com.microsoft::GroupQueryAttention com.microsoft::MatMulNBits "
    "com.microsoft::MultiHeadAttention com.microsoft::QuickGelu com.microsoft::RotaryEmbedding "
    "com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization";

// From the kernels that the CUDA provider of ONNX Runtime 1.32 registers.
inline constexpr Words kFp16OnCuda =
    "Abs Add ArgMax ArgMin Attention AveragePool BatchNormalization CastLike Ceil Clip Compress "
    "Concat ConcatFromSequence ConstantOfShape Conv ConvTranspose Cos CumSum DeformConv "
    "DepthToSpace DequantizeLinear Div Dropout Einsum Elu Equal Erf Exp Expand Flatten Floor GRU "
    "Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater "
    "GreaterOrEqual GroupNormalization HardSigmoid HardSwish Identity If InstanceNormalization "
    "IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax Loop "
    "LpNormalization MatMul Max MaxPool Min Mish Mod Mul Neg NonZero OneHot PRelu Pad Pow "
    "QuantizeLinear RMSNormalization RNN RandomNormal RandomNormalLike RandomUniform "
    "RandomUniformLike Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax "
    "ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize "
    "ReverseSequence RoiAlign RotaryEmbedding Round Scan Scatter ScatterElements ScatterND Selu "
    "SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength "
    "Shrink Sigmoid Sign SimplifiedLayerNormalization Sin Size Slice Softmax Softplus Softsign "
    "SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tanh TensorScatter ThresholdedRelu Tile TopK "
    "Transpose Trilu Unsqueeze Upsample Where com.microsoft::Attention com.microsoft::BiasAdd "
    "com.microsoft::BiasDropout com.microsoft::BiasGelu com.microsoft::BiasSoftmax "
    "com.microsoft::BiasSplitGelu com.microsoft::DecoderMaskedMultiHeadAttention "
    "com.microsoft::DequantizeLinear com.microsoft::EmbedLayerNormalization "
    "com.microsoft::FastGelu com.microsoft::FusedMatMul com.microsoft::GatherBlockQuantized "
    "com.microsoft::Gelu com.microsoft::GroupNorm com.microsoft::GroupQueryAttention "
    "com.microsoft::MatMulBnb4 com.microsoft::MatMulNBits com.microsoft::MoE "
    "com.microsoft::MultiHeadAttention com.microsoft::NhwcConv com.microsoft::PackedAttention "
    "com.microsoft::PackedMultiHeadAttention com.microsoft::QAttention "
    "com.microsoft::QuantizeLinear com.microsoft::QuickGelu com.microsoft::RotaryEmbedding "
    "com.microsoft::SkipGroupNorm com.microsoft::SkipLayerNormalization "
    "com.microsoft::SkipSimplifiedLayerNormalization com.microsoft::TransposeMatMul";
inline constexpr Words kBf16OnCuda =
    "Abs Add ArgMax ArgMin Attention AveragePool CastLike Compress Concat ConcatFromSequence "
    "ConstantOfShape Conv Cos DeformConv Div Dropout Erf Exp Expand Flatten Gather GatherElements "
    "GatherND Gelu Gemm HardSigmoid HardSwish Identity If IsInf IsNaN LayerNormalization Loop "
    "LpNormalization MatMul Max Min Mod Mul Neg OneHot Pad Pow RMSNormalization RandomNormal "
    "RandomNormalLike RandomUniform RandomUniformLike ReduceMean ReduceSum Relu Reshape "
    "ReverseSequence RoiAlign RotaryEmbedding Scan Scatter ScatterElements ScatterND SequenceAt "
    "SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength Sigmoid Sign "
    "SimplifiedLayerNormalization Sin Size Slice Softmax Softplus Softsign Split Sqrt Squeeze Sub "
    "Sum Tanh TensorScatter Tile TopK Transpose Trilu Unsqueeze Where com.microsoft::Attention "
    "com.microsoft::BiasDropout com.microsoft::BiasGelu com.microsoft::FastGelu "
    "com.microsoft::FusedMatMul com.microsoft::GatherBlockQuantized com.microsoft::Gelu "
    "com.microsoft::GroupQueryAttention com.microsoft::MatMulBnb4 com.microsoft::MatMulNBits "
    "com.microsoft::MoE com.microsoft::MultiHeadAttention com.microsoft::QuickGelu "
    "com.microsoft::RotaryEmbedding com.microsoft::SkipLayerNormalization "
    "com.microsoft::SkipSimplifiedLayerNormalization com.microsoft::TransposeMatMul";

// From the table of operators that TensorRT 10.15's ONNX parser publishes.
inline constexpr Words kFp16OnTensorRt =
    "Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool "
    "BatchNormalization BlackmanWindow CastLike Ceil Celu Clip Concat ConstantOfShape Conv "
    "ConvTranspose Cos Cosh CumSum DeformConv DepthToSpace Div Dropout Einsum Elu Equal Erf Exp "
    "Expand EyeLike Flatten Floor GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool "
    "GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization "
    "HammingWindow HannWindow HardSigmoid HardSwish Hardmax Identity If InstanceNormalization "
    "IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax Loop "
    "LpNormalization LpPool MatMul Max MaxPool Mean MeanVarianceNormalization Min Mish Mod Mul "
    "Neg NonMaxSuppression NonZero OneHot PRelu Pad Pow QuantizeLinear RMSNormalization RNN "
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 "
    "ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare Relu Reshape Resize ReverseSequence RoiAlign RotaryEmbedding Round Scan "
    "Scatter ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin Sinh Size Slice Softmax "
    "Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh TensorScatter "
    "ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where";
inline constexpr Words kBf16OnTensorRt =
    "Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool "
    "BatchNormalization CastLike Ceil Celu Clip Concat ConstantOfShape Conv ConvTranspose Cos "
    "Cosh CumSum DepthToSpace Div Dropout Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor "
    "GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool "
    "Greater GreaterOrEqual GroupNormalization HardSigmoid HardSwish Hardmax Identity If "
    "InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log "
    "LogSoftmax Loop LpNormalization LpPool MatMul Max MaxPool Mean MeanVarianceNormalization Min "
    "Mod Mul Neg OneHot PRelu Pad Pow QuantizeLinear RMSNormalization RNN RandomNormal "
    "RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 "
    "ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare Relu Reshape Resize ReverseSequence RotaryEmbedding Round Scan Scatter "
    "ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin Sinh Size Slice Softmax Softplus "
    "Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh TensorScatter ThresholdedRelu Tile "
    "TopK Transpose Trilu Unsqueeze Upsample Where";

}  // namespace mezzo::onnx
