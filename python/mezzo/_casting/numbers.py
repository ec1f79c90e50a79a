"""Numbers that reach a model in ways that its ops cannot see."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from mezzo._compat import marks, patching, table
from mezzo._extension import native

_INTEGERS = (torch.int16, torch.int32, torch.int64)


@functools.cache
def install() -> None:
    """See Note [Numbers that no op sees]."""
    patching.require(table.NUMBERS)
    native.watch_assignments()
    for function in (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor):
        native.watch_constructor(function)


class InputCounts:
    """Tells positions from masks among a model's inputs and buffers on a GPU. See Note [Hints].

    Reading values waits for the GPU, so each argument is read only when it is first passed, and
    each buffer in the first call after it has moved.
    """

    def __init__(self) -> None:
        self._are_counts: dict[tuple[object, ...], bool] = {}
        self._called: set[str] = set()

    def forget_buffers(self) -> None:
        self._called.clear()

    @marks.starts_no_graph
    def hint(self, module: nn.Module, path: str, args: Any, kwargs: dict[str, Any]) -> None:
        if path not in self._called:
            self._called.add(path)
            tables = ((name, each) for name, each in module.named_buffers() if each.dim() > 1)
            self._hint_among(tables, (path, "buffers"))
        self._hint_among(enumerate(args), (path,))
        self._hint_among(kwargs.items(), (path,))

    def _hint_among(self, inputs: Iterable[tuple[object, Any]], place: tuple[object, ...]) -> None:
        for key, value in inputs:
            if type(value) is torch.Tensor:
                if (
                    value.is_cuda
                    and value.dtype in _INTEGERS
                    and self._counts((*place, key), value)
                ):
                    native.hint_at_positions(value)
            elif isinstance(value, dict) and len(place) == 1:
                self._hint_among(value.items(), (*place, key))

    def _counts(self, place: tuple[object, ...], integers: torch.Tensor) -> bool:
        if place not in self._are_counts:
            if not native.can_read(integers):
                return False
            self._are_counts[place] = native.reads_as_counts(integers)
        return self._are_counts[place]
