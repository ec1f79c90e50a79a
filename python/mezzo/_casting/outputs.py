"""Casts what a model returns."""

import copy
import dataclasses
import types
from collections.abc import MutableMapping
from typing import Any

import torch

from mezzo._compat import marks

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)
_CACHE_NAMES = frozenset(
    {"past_key_values", "past_key_value", "past", "presents", "mems", "cache_params"}
)


def _is_cache(name: object) -> bool:
    return isinstance(name, str) and (name in _CACHE_NAMES or name.endswith("cache"))


@marks.starts_no_graph
def cast_outputs(value: Any, dtype: torch.dtype) -> Any:
    """`value` with its floating tensors in `dtype`. Containers are copied only if they change."""
    cast = _cast(value, dtype)
    return value if cast is None else cast


@marks.starts_no_graph
def widen_outputs(value: Any) -> Any:
    """For a script that expects nothing but fp32, so it looks into plain objects too."""
    cast = _cast(value, torch.float32, (torch.distributions.Distribution, types.SimpleNamespace))
    return value if cast is None else cast


def _cast(value: Any, dtype: torch.dtype, opened: tuple[type, ...] = ()) -> Any:
    """None if nothing changes: Dynamo cannot compare containers by identity."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.dtype in _CASTABLE and value.dtype != dtype else None
    cast: Any = None
    if isinstance(value, MutableMapping):
        if changes := _changes(value.items(), dtype, opened):
            cast = dict(value) if type(value) is dict else copy.copy(value)  # For Dynamo.
            for key, item in changes.items():
                cast[key] = item
    elif isinstance(value, tuple | list):
        names = getattr(value, "_fields", range(len(value)))
        if changes := _changes(zip(names, value, strict=True), dtype, opened):
            items = [changes.get(name, item) for name, item in zip(names, value, strict=True)]
            cast = getattr(type(value), "_make", type(value))(items)
    elif changes := _changes(_attributes(value, opened), dtype, opened):
        cast = copy.copy(value)
        for key, item in changes.items():
            object.__setattr__(cast, key, item)
    return cast


def _attributes(value: Any, opened: tuple[type, ...]) -> list[tuple[str, Any]]:
    # The Dynamo of torch 2.11 cannot ask whether a dtype or a device is a dataclass.
    if isinstance(value, (type, torch.dtype, torch.device)):
        return []
    if dataclasses.is_dataclass(value):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return list(vars(value).items()) if opened and isinstance(value, opened) else []


def _changes(items: Any, dtype: torch.dtype, opened: tuple[type, ...]) -> dict[Any, Any]:
    pairs = ((key, _cast(item, dtype, opened)) for key, item in items if not _is_cache(key))
    return {key: cast for key, cast in pairs if cast is not None}
