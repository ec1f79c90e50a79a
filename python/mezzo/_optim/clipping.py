"""Gives `clip_grad_norm_` the norm of the true gradients. See Note [Clipping by hand].

Scripts import that function by name before mezzo could wrap it, so the patch is of the private one
beneath it. The factor that follows from the norm is right for scaled gradients too.
"""

from collections.abc import Iterable
from typing import Any

import torch

from mezzo._compat import patching, table
from mezzo._extension import native
from mezzo._masters.weights import local_part, widen


def guard_clipping() -> None:
    wrappers = dict.fromkeys(("_get_total_norm", "get_total_norm"), _true_norm)
    patching.install(table.CLIPPING, lambda: wrappers, lambda *_: False)


def _true_norm(
    original: Any,
    /,
    tensors: torch.Tensor | Iterable[torch.Tensor],
    norm_type: float = 2.0,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    scales = [] if torch.compiler.is_compiling() else native.scales_in(list(map(local_part, given)))
    if any(scale != 1 for scale in scales):
        with torch.no_grad():
            given = [
                torch.linalg.vector_norm(widen(gradient) / scale, float(norm_type))
                for gradient, scale in zip(given, scales, strict=True)
            ]
    return original(given, norm_type, *args, **kwargs)
