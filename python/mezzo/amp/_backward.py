"""Scales the backward passes of a script that computes in fp16, but has no GradScaler.

The scale never leaves a pass. It goes in at the root, and comes out of each gradient just before
that is added to a `.grad`. So the script's clipping, logging and reducers see true gradients.
An overflow arrives as NaN, which no clamp hides, and the optimizer's step is then skipped.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from mezzo._compat import marks, patching, table
from mezzo._config.loss_scale import LossScale
from mezzo._extension import native
from mezzo._masters.gradient_hooks import differentiate_scaled, is_scaled_root, watch_hooks
from mezzo._optim.outsiders import accumulators_behind
from mezzo.amp._diagnosis import witness
from mezzo.amp._own_scale import own_scale

_DEFAULTS = LossScale()


_retaining = WeakIdKeyDictionary()  # Tensors that are no leaves, but keep their `.grad`.


@dataclasses.dataclass
class _Unscaling:
    """What one backward pass does to the gradients that it delivers."""

    scale: float
    held: set[int]
    lost: list[Tensor] = dataclasses.field(default_factory=list)
    reaches_optimizer: bool = False

    def hook_for(self, leaf: Tensor) -> Callable[..., Any]:
        self.reaches_optimizer |= id(leaf) in self.held
        return functools.partial(self._unscale, id(leaf) in self.held)

    @marks.starts_no_graph
    def _unscale(self, is_held: bool, gradients: tuple[Tensor | None]) -> tuple[Tensor | None]:
        return (None if gradients[0] is None else self.true_gradient(gradients[0], is_held),)

    def true_gradient(self, scaled: Tensor, is_held: bool) -> Tensor:
        """No step is there to be skipped for a tensor that no optimizer holds, so it gets zero."""
        true = (scaled / self.scale).add_(scaled, alpha=0)
        if is_held or true.is_sparse:
            return true
        self.lost.append(true.isnan().any())
        return true.masked_fill_(self.lost[-1], 0)


def _require_tensors(roots: list[Any]) -> None:
    if not all(isinstance(root, Tensor) for root in roots):
        raise RuntimeError(
            "mezzo.amp cannot scale a backward pass that starts from a GradientEdge; use bf16"
        )


@marks.breaks_graph
def _backward(
    original: Any, /, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
) -> None:
    roots: list[Any] = (
        [tensors]
        if isinstance(tensors, Tensor | torch.autograd.graph.GradientEdge)
        else list(tensors)
    )
    outer_scale = native.scale_of_running_pass()
    if not native.in_backward() and grad_tensors is None:
        witness.before_backward(roots)
    if not own_scale.is_needed:
        original(roots, grad_tensors, *args, **kwargs)
        return
    _require_tensors(roots)
    # A reentrant checkpoint runs a pass on scaled gradients, and hands those of its inputs on.
    is_continued = outer_scale != 1 and grad_tensors is not None
    is_scaled = is_continued or all(map(is_scaled_root, roots))
    unscaling = _Unscaling(
        outer_scale if is_scaled else own_scale.begin_pass(), own_scale.held_weights()
    )
    leaves = [
        (node, leaf)
        for node, leaf in _leaves_behind(roots)
        if not is_continued or isinstance(leaf, nn.Parameter) or id(leaf) in unscaling.held
    ]
    if is_scaled:
        with _hooked(leaves, unscaling):
            original(roots, grad_tensors, *args, **kwargs)
        return
    inputs = tree_leaves(kwargs.get("inputs", args[3:4]))
    with _hooked(leaves, unscaling), _retained_apart(inputs, unscaling):
        differentiate_scaled(original, unscaling.scale, None, roots, grad_tensors, *args, **kwargs)
    if not unscaling.reaches_optimizer and any(map(bool, unscaling.lost)):
        _report_loss(unscaling.scale)


def _leaves_behind(roots: list[Tensor]) -> Iterator[tuple[Node, Tensor]]:
    starts = [torch.autograd.graph.get_gradient_edge(r).node for r in roots if r.requires_grad]
    return accumulators_behind(starts)


@contextlib.contextmanager
def _hooked(leaves: list[tuple[Node, Tensor]], unscaling: _Unscaling) -> Iterator[None]:
    """A weight that an inner pass reaches too gets that pass's hook in the place of this one's."""
    added = []
    try:
        for node, leaf in leaves:
            notes: Any = node.metadata
            hooks = notes.setdefault(__name__, [])
            hooks.append(unscaling.hook_for(leaf))
            handle = (
                None
                if len(hooks) > 1
                else node.register_prehook(functools.partial(_run_last, hooks))
            )
            added.append((hooks, handle))
        yield
    finally:
        for hooks, handle in added:
            hooks.pop()
            if handle is not None:
                handle.remove()


@marks.starts_no_graph
def _run_last(hooks: list[Callable[..., Any]], gradients: Any) -> Any:
    return hooks[-1](gradients)


@contextlib.contextmanager
def _retained_apart(inputs: list[Any], unscaling: _Unscaling) -> Iterator[None]:
    for each in inputs:
        if isinstance(each, Tensor) and each.grad_fn is not None:
            each.retain_grad()
    earlier = [(tensor, tensor.grad) for tensor in _retaining if tensor.retains_grad]
    for tensor, _ in earlier:
        tensor.grad = None
    try:
        yield
    finally:
        for tensor, before in earlier:
            if tensor.grad is not None:
                true = unscaling.true_gradient(tensor.grad, is_held=False)
                before = true if before is None else before + true
            tensor.grad = before


def _report_loss(scale: float) -> None:
    warnings.warn(
        f"a backward pass has overflowed at the loss scale {scale:g}, and no optimizer is there to "
        f"skip a step, so the gradients that overflowed are zero. The next pass has a lower scale",
        stacklevel=5,
    )
    own_scale.update(native.GradientCheck(finite=False), [])


@marks.breaks_graph
def _grad(
    original: Any, /, outputs: Any, inputs: Any, grad_outputs: Any = None, *args: Any, **kwargs: Any
) -> Any:
    roots = tree_leaves(outputs)
    is_inner = native.scale_of_running_pass() != 1 and grad_outputs is not None
    # As under vmap, or while a graph is compiled.
    is_traced = any(isinstance(root, Tensor) and not native.is_plain(root) for root in roots)
    if not own_scale.is_needed or is_inner or is_traced or any(map(is_scaled_root, roots)):
        return original(outputs, inputs, grad_outputs, *args, **kwargs)
    _require_tensors(roots)
    # The script takes the result as it comes, so an overflow means another try.
    rest = (outputs, inputs, grad_outputs, True, *args[1:])
    kwargs.pop("retain_graph", None)
    scale = own_scale.value
    while True:
        result = differentiate_scaled(original, scale, None, *rest, **kwargs)
        found = (each for each in tree_leaves(result) if each is not None)
        if scale <= _DEFAULTS.min_scale or all(each.sum().isfinite() for each in found):
            return result
        scale *= _DEFAULTS.backoff_factor**4


def _retain_grad(original: Any, tensor: Tensor) -> None:
    original(tensor)
    _retaining[tensor] = None


def _add_param_group(original: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    own_scale.optimizers.add(optimizer)


def install(*, scales: bool) -> None:
    if scales:
        watch_hooks()
    wrappers: dict[str, patching.Wrapper] = {
        "backward": _backward,
        "grad": _grad,
        "retain_grad": _retain_grad,
        "add_param_group": _add_param_group,
    }
    patching.require(table.AMP_BACKWARD)
    patching.install(table.AMP_BACKWARD, lambda: wrappers, lambda *_: True)
