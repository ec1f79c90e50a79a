"""The record of one run: each op with its module, and a summary of what it read and wrote."""

import collections
import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from mezzo import _core
from mezzo._casting.scopes import join_path
from mezzo._extension import NARROW, native

FAMILIES = _core.known_ops()
OUTSIDE = "<loss_fn>"  # In place of a module's path.


class Site(NamedTuple):
    """What one rule can move to fp32: an op in a module, or one of the module's weights."""

    module: str
    op: str  # Or the weight's name.

    @property
    def is_weight(self) -> bool:
        return "::" not in self.op

    def __str__(self) -> str:
        if self.is_weight:
            return join_path(*self)
        return f"{self.op.removeprefix('aten::')} in {self.module or 'the model'}"


@dataclasses.dataclass(eq=False)
class Value:
    shape: torch.Size
    dtype: torch.dtype
    summary: native.Summary | None = None
    gradient: native.Summary | None = None
    readers: int = 0

    @property
    def influence(self) -> float:
        """The most that the loss moves for each relative change of this tensor."""
        return self.summary.norm * self.gradient.norm if self.summary and self.gradient else 0

    @property
    def sensitivity(self) -> float:
        """The square of what it moves, if the elements change independently."""
        return self.influence**2 / max(self.shape.numel(), 1)


@dataclasses.dataclass(eq=False)
class Call:
    """A weight is a call too, with itself as the only output."""

    site: Site
    low: bool  # It rounds its inputs.
    inputs: list[Value]
    outputs: list[Value]

    @property
    def values(self) -> list[Value]:
        return self.inputs + self.outputs

    @property
    def is_narrow(self) -> bool:
        return self.low or any(value.dtype in NARROW for value in self.outputs)

    @property
    def work(self) -> float:
        """The number of its multiplications, if it is a product."""
        family, shapes = FAMILIES.get(self.site.op), [value.shape for value in self.inputs]
        if family not in {"matmul", "conv", "attention", "rnn"} or len(shapes) < 2:
            return 0
        first, second, size = shapes[0], shapes[1], self.outputs[0].shape.numel()
        if family == "conv":
            return (first.numel() if "transpose" in self.site.op else size) * second[1:].numel()
        if family == "attention":
            return (first.numel() + size) * second[-2]
        if family == "rnn":
            return first[:-1].numel() * sum(s.numel() for s in shapes[1:] if len(s) == 2)
        if self.site.op in {"aten::einsum", "aten::tensordot"}:
            return math.sqrt(first.numel() * second.numel() * size)
        return size * (second if "add" in self.site.op else first)[-1:].numel()


class Record:
    """Observes a model that is initialized. With `detailed` false it notes only the types.

    A site's calls are numbered, so that they can be found again in the record of another run.
    """

    def __init__(self, model_id: int, weights: dict[Site, nn.Parameter], *, detailed: bool) -> None:
        self.calls: dict[tuple[Site, int], Call] = {}
        self._model_id = model_id
        self._detailed = detailed
        self._counts: collections.Counter[Site] = collections.Counter()
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], int, Value]] = {}
        self._hooks = contextlib.ExitStack()
        self._sites = {id(weight): site for site, weight in weights.items()}
        self.weights = {site: Value(w.shape, w.dtype) for site, w in weights.items()}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # An observer holds for one thread, and checkpointing calls ops during backward.
        with self._hooks, torch.autograd.set_multithreading_enabled(False):
            # It has to see each op, on real tensors.
            self._hooks.enter_context(torch.compiler.set_stance("force_eager"))
            self._hooks.callback(native.exchange_observer, native.exchange_observer(self._note))
            yield
        self._seen.clear()
        for site in self.weights:
            self._note_weight(site)

    def narrow_sites(self) -> set[Site]:
        sites = {call.site for call in self.calls.values() if call.is_narrow}
        sites |= {site for site, value in self.weights.items() if value.dtype in NARROW}
        return {site for site in sites if site.module != OUTSIDE}

    def _note(
        self, op: str, scope: str, low: bool, inputs: list[torch.Tensor]
    ) -> Callable[[list[torch.Tensor]], None]:
        site = Site(scope if native.current_model() == self._model_id else OUTSIDE, op)
        values = [self._value_of(tensor) for tensor in inputs if _is_plain(tensor)]
        for value in values:
            value.readers += 1

        def finish(outputs: list[torch.Tensor]) -> None:
            results = [self._new_value(tensor) for tensor in outputs if _is_plain(tensor)]
            if results:
                self.calls[site, self._counts[site]] = Call(site, low, values, results)
                self._counts[site] += 1

        return finish

    def _note_weight(self, site: Site) -> Value:
        if (site, 0) not in self.calls:
            self.calls[site, 0] = Call(site, low=False, inputs=[], outputs=[self.weights[site]])
        return self.weights[site]

    def _value_of(self, tensor: torch.Tensor) -> Value:
        if id(tensor) in self._sites:
            return self._note_weight(self._sites[id(tensor)])
        if id(tensor._base) in self._sites:
            self._note_weight(self._sites[id(tensor._base)])
        if id(tensor) in self._seen:
            reference, version, value = self._seen[id(tensor)]
            if reference() is tensor and version == _version_of(tensor):
                return value
        return self._new_value(tensor)

    def _new_value(self, tensor: torch.Tensor) -> Value:
        value = Value(tensor.shape, tensor.dtype)
        if self._detailed:
            value.summary = native.Summary(tensor, has_masks=True)
            self._seen[id(tensor)] = (weakref.ref(tensor), _version_of(tensor), value)
            if tensor.requires_grad and torch.is_grad_enabled():
                hook = tensor.register_hook(functools.partial(_note_gradient, value))
                self._hooks.callback(hook.remove)
        return value


def _note_gradient(value: Value, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        value.gradient = native.Summary(gradient, has_masks=False)


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in {torch.Tensor, nn.Parameter}
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )
