"""Casts what a model returns."""

import copy
import dataclasses
from collections.abc import MutableMapping
from typing import Any

import torch

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)
_CACHE_NAMES = frozenset(
    {"past_key_values", "past_key_value", "past", "presents", "mems", "cache_params"}
)


def _is_cache(name: object) -> bool:
    return isinstance(name, str) and (name in _CACHE_NAMES or name.endswith("cache"))


def cast_outputs(value: Any, dtype: torch.dtype) -> Any:
    """`value` with its floating tensors in `dtype`. Containers are copied only if they change."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.dtype in _CASTABLE else value
    if isinstance(value, MutableMapping):
        changes = _changes(value.items(), dtype)
        value = copy.copy(value) if changes else value
        for key, item in changes.items():
            value[key] = item
    elif isinstance(value, tuple | list):
        names = getattr(value, "_fields", range(len(value)))
        changes = _changes(zip(names, value, strict=True), dtype)
        if changes:
            items = [changes.get(name, item) for name, item in zip(names, value, strict=True)]
            value = getattr(value, "_make", type(value))(items)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
        changes = _changes(fields, dtype)
        value = copy.copy(value) if changes else value
        for key, item in changes.items():
            object.__setattr__(value, key, item)
    return value


def _changes(items: Any, dtype: torch.dtype) -> dict[Any, Any]:
    pairs = ((key, item, cast_outputs(item, dtype)) for key, item in items if not _is_cache(key))
    return {key: cast for key, item, cast in pairs if cast is not item}
