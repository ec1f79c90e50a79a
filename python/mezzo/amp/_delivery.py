"""Takes the scale out of each gradient of a backward pass, just before it is added to a `.grad`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.weak import WeakIdKeyDictionary

from mezzo._compat import marks
from mezzo.amp._own_scale import own_scale, values_of

retaining = WeakIdKeyDictionary()  # Tensors that are no leaves, but keep their `.grad`.


def are_finite(gradients: Iterable[Tensor | None]) -> bool:
    values = [values_of(each) for each in gradients if each is not None and each.numel()]
    return bool(torch.nn.utils.get_total_norm(values, torch.inf).isfinite())


@dataclasses.dataclass
class Delivery:
    scale: float
    can_undo: bool = False
    spreads: bool = False  # Whether an earlier overflow has to reach other processes.
    # Each with what its `.grad` was before, if that has to be known.
    reached: dict[Tensor, Tensor | None] = dataclasses.field(default_factory=dict)

    def is_finite(self) -> bool:
        return are_finite(tensor.grad for tensor in self.reached)

    def undo(self) -> None:
        for tensor, before in self.reached.items():
            if before is None or tensor.grad is None or before.requires_grad:
                tensor.grad = before
            else:
                tensor.grad.detach().copy_(before)

    def _unscaled(self, scaled: Tensor) -> Tensor:
        """Infinity becomes NaN, which no hook's clamp hides."""
        return (scaled / self.scale).add_(scaled, alpha=0)

    def _receive(self, leaf: Tensor, gradients: tuple[Tensor | None]) -> tuple[Tensor | None]:
        if gradients[0] is None:
            return gradients
        if leaf not in self.reached:
            before = leaf.grad if self.can_undo else None
            self.reached[leaf] = None if before is None else before.clone()
        true = self._unscaled(gradients[0])
        return (true * torch.nan if self.spreads and own_scale.is_spoilt(leaf) else true,)

    @contextlib.contextmanager
    def to_leaves(self, leaves: list[tuple[Node, Tensor]]) -> Iterator[None]:
        """A leaf that an inner pass reaches too gets only that pass's hook meanwhile."""
        with contextlib.ExitStack() as exits:
            for node, leaf in leaves:
                notes: Any = node.metadata
                hooks = notes.setdefault(__name__, [])
                if not hooks:
                    exits.callback(node.register_prehook(functools.partial(_last, hooks)).remove)
                hooks.append(functools.partial(self._receive, leaf))
                exits.callback(hooks.pop)
            yield

    @contextlib.contextmanager
    def to_retaining(self) -> Iterator[None]:
        earlier = [(tensor, tensor.grad) for tensor in retaining if tensor.retains_grad]
        for tensor, _ in earlier:
            tensor.grad = None
        try:
            yield
        finally:
            for tensor, before in earlier:
                if tensor.grad is None:
                    tensor.grad = before
                    continue
                self.reached[tensor] = before
                true = self._unscaled(tensor.grad)
                tensor.grad = true if before is None else before + true


@marks.starts_no_graph
def _last(hooks: list[Callable[..., Any]], gradients: Any) -> Any:
    return hooks[-1](gradients)
