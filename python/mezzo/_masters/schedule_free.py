"""`ScheduleFreeWrapper` swaps a weight with its second point by their bytes, past the masters."""

from typing import Any

import torch

from mezzo._compat import patching, table
from mezzo._extension import NARROW, native


def follow_schedule_free() -> None:
    patching.install(table.SCHEDULE_FREE, lambda: {"swap": _swap}, lambda *_: False)


def _swap(original: Any, point: torch.Tensor, weight: torch.Tensor, /) -> None:
    if not native.has_master(weight):
        original(point, weight)
        return
    if point.dtype in NARROW:  # A clone of the weight, which a checkpoint would round.
        point.data = point.float()
    values = weight.float()
    weight.copy_(point)
    point.copy_(values)
