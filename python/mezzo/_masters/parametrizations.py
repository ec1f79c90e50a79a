"""`torch.nn.utils.parametrize` stores what it has computed in fp32 in the 16-bit weight."""

from typing import Any

import torch

from mezzo._compat import patching, table
from mezzo._extension import native


def follow_parametrizations() -> None:
    patching.install(table.PARAMETRIZE, lambda: {"_maybe_set": _set}, lambda *_: False)


def _set(original: Any, weight: torch.Tensor, values: torch.Tensor) -> None:
    if native.has_master(weight) and values.dtype == torch.float32:
        values = native.with_master(values, weight.dtype)
    original(weight, values)
