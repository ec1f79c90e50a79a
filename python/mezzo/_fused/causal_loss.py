"""Spares the loss of transformers' language models its fp32 copy of the logits.

It calls `logits.float()` only for the sake of `cross_entropy`, whose fused kernel reads 16 bits and
computes in fp32 anyway.
"""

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


@marks.passes_through
def _causal_loss(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    logits = args[0] if args else kwargs.get("logits")
    if torch.compiler.is_compiling() or not _needs_no_copy(logits):
        return original(*args, **kwargs)
    with _KeepNarrow(logits):
        return original(*args, **kwargs)


def install() -> None:
    patching.install(table.CAUSAL_LOSS, lambda: {"ForCausalLM": _causal_loss}, lambda *_: False)
