"""Moments in 8 bits outside the step. In a weight's state, each is a dict of codes and scales.

Note [Moments in 8 bits] in `src/kernels/step/codes.h` has the format.
"""

from collections.abc import Mapping
from typing import Any

import torch

from mezzo._extension import NARROW, native
from mezzo._masters.weights import local_part, sharded_like


def is_coded(name: object, value: object) -> bool:
    return isinstance(value, dict) and "codes" in value and _bears_8_bits(name) is not None


def _bears_8_bits(name: object) -> bool | None:
    """None for what is no moment of the fused step."""
    return native.bears_8_bits(name) if isinstance(name, str) else None


def coded_moments(entry: object) -> dict[str, dict[str, torch.Tensor]]:
    items = entry.items() if isinstance(entry, Mapping) else ()
    return {name: value for name, value in items if is_coded(name, value)}


def decoded_moments(weight: torch.Tensor, entry: object) -> dict[str, torch.Tensor]:
    """The coded ones as plain PyTorch has them. Encoding those again loses nothing."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return {
        name: sharded_like(weight, native.decode_moment(name, moment).to(dtype))
        for name, moment in coded_moments(entry).items()
    }


def encoded_moments(weight: torch.Tensor, entry: Mapping[Any, Any]) -> dict[str, Any]:
    """All of them in 8 bits, or none if the fused step would not keep them so.

    Codes are never a DTensor, because their blocks belong to this process's part.
    """
    moments = {n: v for n, v in entry.items() if v is not None and _bears_8_bits(n) is not None}
    part = local_part(weight)
    if part.is_meta or part.dtype not in {torch.float32, *NARROW}:
        return {}
    if any(not _bears_8_bits(n) or getattr(v, "is_sparse", False) for n, v in moments.items()):
        return {}
    return {n: native.encode_moment(n, local_part(value), part) for n, value in moments.items()}
