"""Formulas for the ops that have a kernel on CUDA and none on the CPU."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _rms_norm(x, shape, weight, eps):
    assert weight is None or weight.dtype == x.dtype, "CUDA's kernel needs one type"
    axes = list(range(-len(shape), 0))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = (wide.square().mean(axes, keepdim=True) + eps).rsqrt()
    return (wide * rstd * (1 if weight is None else weight)).to(x.dtype).contiguous(), rstd


def _rms_norm_backward(gradient, x, shape, rstd, weight, wanted):
    assert gradient.dtype == x.dtype, "CUDA's kernel needs one type"
    axes = list(range(-len(shape), 0))
    normalized = x * rstd
    scaled = gradient.to(rstd.dtype) * (1 if weight is None else weight)
    of_x = (scaled - normalized * (scaled * normalized).mean(axes, keepdim=True)) * rstd
    of_weight = (gradient * normalized).sum_to_size(shape)
    return tuple(
        g.to(x.dtype) if w else None for g, w in zip((of_x, of_weight), wanted, strict=True)
    )


def _with_bias(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _with_bias(from_input, input_bias) + _with_bias(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x = _with_bias(from_input, input_bias).chunk(3, 1)
    h = _with_bias(from_hidden, hidden_bias).chunk(3, 1)
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return candidate + (x[1] + h[1]).sigmoid() * (hidden - candidate), from_input


def register():
    _library.impl("_fused_rms_norm", _rms_norm, "CUDA")
    _library.impl("_fused_rms_norm_backward", _rms_norm_backward, "CUDA")
    # Above autograd, which then differentiates the formulas.
    _library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA", allow_override=True)
    _library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA", allow_override=True)
