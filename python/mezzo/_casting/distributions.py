"""In a region, some distributions of torch draw from fp32 copies of their parameters.

Casting ops does not reach them. Most ask for uniform noise in their parameters' type, which in
bf16 is often exactly 0 and has no tails. `Dirichlet`, and with it `Beta`, saves its concentration
before any op can cast it, for a backward kernel that lacks 16-bit types.
"""

import copy
from typing import Any

import torch

from mezzo._compat import marks, patching, table
from mezzo._extension import native


@marks.passes_through
def _rsample(original: Any, distribution: Any, /, *args: Any, **kwargs: Any) -> Any:
    narrow = {
        name: value
        for name, value in vars(distribution).items()
        if isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.float16)
    }
    # Dynamo cannot ask for the region.
    if narrow and (torch.compiler.is_compiling() or native.current_region()):
        distribution = copy.copy(distribution)
        for name, value in narrow.items():
            setattr(distribution, name, value.float())
    return original(distribution, *args, **kwargs)


def install() -> None:
    patching.install(table.DISTRIBUTIONS, lambda: {"rsample": _rsample}, lambda *_: False)
