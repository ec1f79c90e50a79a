"""Optimizers that `initialize` was not given, and the weights that they hold.

Their own ops update a 16-bit weight's master. See Note [Edits of weights]. But they know nothing
of a loss scale.
"""

import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import optim
from torch.autograd.graph import Node
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mezzo._extension import NARROW, native
from mezzo._masters.weights import (
    find_parameter,
    known_parameters,
    owner_of,
    parameter_of,
    weights_of,
)

# Their steps consist of ops that keep masters, and depend on no property of the weights' type.
_ELEMENTWISE = {optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.RMSprop}


class Bystanders:
    """The tensors that a control's scaled losses may reach, but no initialized optimizer holds."""

    def __init__(self, control: native.StepControl) -> None:
        self._control = control
        self._losses = 0
        self._has_warned = False
        self.reached: list[native.Parameter] = []

    def look_behind(self, loss: torch.Tensor) -> None:
        """A walk through the graph is slow, so the gaps between walks double."""
        self._losses += 1
        if self._losses.bit_count() > 1:
            return
        self.reached = [parameter_of(leaf, exact=True) for leaf in _leaves_behind(loss)]
        if not self._has_warned and any(map(_has_backward_hooks, map(owner_of, self.reached))):
            self._has_warned = True
            warnings.warn(
                "a module has a backward hook, which gets true gradients, while each .grad carries "
                "the loss scale. If you make .grad from what the hook keeps, as Opacus does, set "
                "that of mezzo.master_params(optimizer) instead, or use bf16",
                stacklevel=4,
            )
        may_thaw = (p for p in known_parameters() if not p.weight.requires_grad)
        self._control.add_bystanders([p for p in (*self.reached, *may_thaw) if not p.watched])


def _has_backward_hooks(module: torch.nn.Module | None) -> bool:
    return module is not None and bool(module._backward_hooks or module._backward_pre_hooks)


def _leaves_behind(loss: torch.Tensor) -> Iterator[torch.Tensor]:
    leaves = (leaf for _, leaf in accumulators_behind([loss.grad_fn]))
    return (leaf for leaf in leaves if type(leaf) in {torch.Tensor, torch.nn.Parameter})


def accumulators_behind(nodes: Iterable[Node | None]) -> Iterator[tuple[Node, torch.Tensor]]:
    """The nodes that add to a `.grad`, each with its leaf."""
    waiting, seen = list(nodes), set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
            if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
                yield node, leaf


@functools.cache
def watch_outsiders() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or leads_to_mezzo(optimizer):
        return
    known = [p for p in map(find_parameter, weights_of(optimizer)) if p is not None]
    name = type(optimizer).__name__
    cure = "Pass it to mezzo.initialize and to scale_loss, together with any other optimizers"
    if scaled := [parameter for parameter in known if parameter.pending_scale != 1]:
        fault = (
            f"the gradients of this {name} optimizer come from a loss that was scaled by "
            f"{scaled[0].pending_scale:g}, which it knows nothing of"
        )
        # Code that has looked at all of them may have unscaled them too.
        if not all(parameter.gradient_was_seen for parameter in scaled):
            raise RuntimeError(f"{fault}. No step was taken. {cure}")
        warnings.warn(f"{fault}. {cure}", stacklevel=3)
    narrow = [parameter for parameter in known if parameter.weight.dtype in NARROW]
    if narrow and type(optimizer) not in _ELEMENTWISE:
        warnings.warn(
            f"this {name} optimizer was not initialized, so parts of its step may run in 16 bits. "
            f"Pass it to mezzo.initialize",
            stacklevel=3,
        )
    for parameter in narrow:
        parameter.follow_weight()
        _give_masters(optimizer.state.get(parameter.weight))


def leads_to_mezzo(optimizer: optim.Optimizer) -> bool:
    """Whether it is initialized, or wraps one that is, as Lookahead and SAM may."""
    inner = (value for value in vars(optimizer).values() if isinstance(value, optim.Optimizer))
    return "_mezzo" in vars(optimizer) or any("_mezzo" in vars(each) for each in inner)


def _give_masters(entry: object) -> None:
    """To state that has come from a checkpoint. New state has them from `zeros_like`."""
    if isinstance(entry, dict):
        for key, value in entry.items():
            is_narrow = type(value) is torch.Tensor and value.dtype in NARROW
            if is_narrow and value.layout == torch.strided and not native.has_master(value):
                entry[key] = native.with_master(value, value.dtype)
