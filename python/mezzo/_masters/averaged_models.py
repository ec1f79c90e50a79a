"""An `AveragedModel` that was made before `initialize` is fp32, and torch may refuse it 16 bits."""

import types
from typing import Any

import torch

from mezzo._compat import patching, table
from mezzo._extension import NARROW, native

_REFUSED = NARROW if torch.__version__ < "2.13" else (torch.float16,)


def follow_averaged_models() -> None:
    patching.install(table.AVERAGING, lambda: {"update_parameters": _update}, lambda *_: False)


def _update(original: Any, average: torch.nn.Module, /, model: torch.nn.Module) -> None:
    pairs = list(zip(average.parameters(), model.parameters(), strict=False))
    if not any(_needs_master(*pair) for pair in pairs):
        original(average, model)
        return
    weights = [new.detach().float() if _needs_master(old, new) else new for old, new in pairs]
    original(average, types.SimpleNamespace(parameters=lambda: weights, buffers=model.buffers))


def _needs_master(old: torch.Tensor, new: torch.Tensor) -> bool:
    return old.dtype == torch.float32 and new.dtype in _REFUSED and native.has_master(new)
