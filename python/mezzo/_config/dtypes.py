"""Types as users give them: by name or as a `torch.dtype`."""

from typing import TYPE_CHECKING, TypeAlias

from mezzo import _core

if TYPE_CHECKING:
    import torch

DtypeLike: TypeAlias = "str | torch.dtype"


def parse_dtype(dtype: DtypeLike, argument: str) -> _core.Dtype:
    return _core.parse_dtype(str(dtype), argument)


def parse_16_bit_dtype(dtype: DtypeLike) -> _core.Dtype:
    parsed = parse_dtype(dtype, "dtype")
    _core.require_16_bits(parsed)
    return parsed
