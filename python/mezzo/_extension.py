"""Loads the extension module that is built against torch."""

from collections.abc import Callable
from typing import Any, TypeVar

from mezzo import _build

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "training with mezzo needs PyTorch: pip install torch", name=error.name
    ) from error

_build.require_torch(torch.__version__)

from mezzo import _core  # noqa: E402
from mezzo import _torch as native  # noqa: E402

__all__ = ["NARROW", "TORCH_DTYPES", "native", "outside_regions"]

_Result = TypeVar("_Result")

TORCH_DTYPES = {dtype: native.torch_dtype(dtype) for dtype in _core.Dtype.__members__.values()}

# The 16-bit types.
NARROW = tuple(TORCH_DTYPES[dtype] for dtype in TORCH_DTYPES if dtype.bytes == 2)


def outside_regions(work: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    outer = native.leave_regions()
    try:
        return work(*args, **kwargs)
    finally:
        outer.restore()
