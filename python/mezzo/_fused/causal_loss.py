"""Spares the loss of transformers' language models its fp32 copy of the logits.

It calls `logits.float()` only for the sake of `cross_entropy`, whose fused kernel reads 16 bits and
computes in fp32 anyway.
"""

import contextlib
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from mezzo._compat import marks, patching, table
from mezzo._extension import NARROW, native


class _KeepNarrow(TorchFunctionMode):
    def __init__(self, logits: torch.Tensor) -> None:
        self._logits = logits

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.float and args[0] is self._logits:
            return self._logits
        return func(*args, **kwargs or {})


@marks.starts_no_graph
def _needs_no_copy(logits: Any) -> bool:
    if type(logits) is not torch.Tensor or logits.dtype not in NARROW or not logits.is_cpu:
        return False
    if not native.runs_in_16_bits() or not native.is_plain(logits):
        return False
    # The policy may have taken the op out of its class.
    trial = F.cross_entropy(logits.new_zeros(1, 2), logits.new_zeros(1, dtype=torch.int64))
    return trial.dtype == torch.float32


def is_stock(function: object) -> bool:
    """Whether a model's `loss_function` is one of transformers' own plain losses."""
    return getattr(function, "__module__", "") == "transformers.loss.loss_utils"


@marks.passes_through
def _loss_without_copy(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    logits: Any = args[0] if args else kwargs.get("logits")
    with _KeepNarrow(logits) if _needs_no_copy(logits) else contextlib.nullcontext():
        return function(*args, **kwargs)


@marks.passes_through
def _get_loss_function(original: Any, model: Any) -> Any:
    """transformers compares these functions by identity, but not during a pass."""
    function = original(model)
    if torch.compiler.is_compiling() or not is_stock(function) or not native.current_model():
        return function
    return functools.update_wrapper(functools.partial(_loss_without_copy, function), function)


def install() -> None:
    wrappers = {"loss_function": _get_loss_function}
    patching.install(table.CAUSAL_LOSS, lambda: wrappers, lambda *_: False)
