"""Optimizers that `initialize` was not given, and the weights that they hold.

Their own ops update a 16-bit weight's master. See Note [Edits of weights]. But they know nothing
of a loss scale.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mezzo._extension import NARROW, native
from mezzo._masters.weights import find_parameter, parameter_of, weights_of


class Bystanders:
    """The weights that a control's scaled losses reach, but that no initialized optimizer holds."""

    def __init__(self, control: native.StepControl) -> None:
        self._control = control
        self._losses = 0
        self.parameters: list[native.Parameter] = []

    def look_behind(self, loss: torch.Tensor) -> None:
        """A walk through the graph is slow, so the gaps between walks double."""
        self._losses += 1
        if self._losses.bit_count() > 1:
            return
        reached = (parameter_of(weight, exact=True) for weight in _weights_behind(loss))
        self.parameters += [p for p in reached if not p.watched and p not in self.parameters]
        self._control.set_bystanders(self.parameters)


def _weights_behind(loss: torch.Tensor) -> Iterator[nn.Parameter]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
            if type(weight := getattr(node, "variable", None)) is nn.Parameter:
                yield weight


@functools.cache
def watch_outsiders() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or "_mezzo" in vars(optimizer):
        return
    for weight in weights_of(optimizer):
        parameter = find_parameter(weight)
        if parameter is None:
            continue
        if parameter.pending_scale != 1:
            raise RuntimeError(
                f"the gradients of this {type(optimizer).__name__} optimizer carry a loss scale of "
                f"{parameter.pending_scale:g} that it knows nothing of. No step was taken. Pass it "
                f"to mezzo.initialize and to scale_loss, together with the other optimizers"
            )
        if weight.dtype in NARROW:
            parameter.follow_weight()
            _give_masters(optimizer.state.get(weight))


def _give_masters(entry: object) -> None:
    """To state that has come from a checkpoint. New state has them from `zeros_like`."""
    if isinstance(entry, dict):
        for key, value in entry.items():
            is_narrow = type(value) is torch.Tensor and value.dtype in NARROW
            if is_narrow and value.layout == torch.strided and not native.has_master(value):
                entry[key] = native.with_master(value, value.dtype)
