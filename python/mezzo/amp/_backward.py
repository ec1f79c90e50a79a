"""Scales the backward passes of a script that computes in fp16, but has no GradScaler.

The scale never leaves a pass, so the script's clipping, logging and reducers see true gradients.
There are two ways to deal with an overflow:

- The pass is undone and *repeated* with a lower scale. That keeps its graph, and so its memory, and
  a reducer would not bear it. It is for passes whose gradients the script may use by itself, and
  for those that find the first scale.
- What has overflowed is set to zero, and the next step of its optimizer is *skipped*.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, distributed, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from mezzo._compat import marks, patching, table
from mezzo._config.loss_scale import LossScale
from mezzo._extension import native
from mezzo._masters.gradient_hooks import differentiate_scaled, is_scaled_root, watch_hooks
from mezzo._masters.weights import find_parameter, owner_of
from mezzo._optim.outsiders import accumulators_behind
from mezzo.amp._delivery import Delivery, are_finite, retaining
from mezzo.amp._diagnosis import witness
from mezzo.amp._own_scale import own_scale

_FLOOR = LossScale().min_scale
_running: list[Delivery] = []


def _scales_to_try(roots: list[Tensor]) -> Iterator[float]:
    """If none will do, the gradients are broken in fp32 too, and 1 keeps most of the others."""
    scale = own_scale.value if all(root.isfinite().all() for root in roots) else 0
    while scale >= _FLOOR:
        yield scale
        scale /= 4
    yield 1


def _require_tensors(roots: list[Any]) -> None:
    if not all(isinstance(root, Tensor) for root in roots):
        raise RuntimeError(
            "mezzo.amp cannot scale a backward pass that starts from a GradientEdge; use bf16"
        )


def _is_initialized(leaf: Tensor) -> bool:
    parameter = find_parameter(leaf)
    return parameter is not None and owner_of(parameter) is not None


@marks.breaks_graph
def _backward(
    original: Any,
    /,
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    roots: list[Any] = [tensors] if isinstance(tensors, Tensor | GradientEdge) else list(tensors)
    if not native.in_backward() and grad_tensors is None:
        witness.before_backward(roots)
    leaves = _leaves_behind(roots) if own_scale.is_needed else []
    if not leaves or any(_is_initialized(leaf) for _, leaf in leaves):
        original(roots, grad_tensors, retain_graph, *args, **kwargs)
        return

    outer_scale, held = native.scale_of_running_pass(), own_scale.held_weights()
    is_continued = bool(_running) and native.in_backward() and grad_tensors is not None
    if is_continued:  # A reentrant checkpoint hands the gradients of its inputs on.
        leaves = [(node, leaf) for node, leaf in leaves if _is_weight(leaf, held)]
    if is_continued or all(map(is_scaled_root, roots)):
        outer = _running[-1] if _running else Delivery(1)
        with dataclasses.replace(outer, scale=outer_scale).to_leaves(leaves):
            original(roots, grad_tensors, retain_graph, *args, **kwargs)
        return

    def run(delivery: Delivery) -> bool:
        rest = (grad_tensors, delivery.can_undo or retain_graph, *args)
        _running.append(delivery)
        try:
            with delivery.to_leaves(leaves), delivery.to_retaining():
                differentiate_scaled(original, delivery.scale, None, roots, *rest, **kwargs)
        finally:
            _running.pop()
        return delivery.is_finite()

    for each in tree_leaves(kwargs.get("inputs", args[2:3])):
        if isinstance(each, Tensor) and each.grad_fn is not None:
            each.retain_grad()
    own_scale.warn_of_unused_overflow()
    trains = any(id(leaf) in held for _, leaf in leaves)
    trains = trains and all(_is_weight(leaf, held) for _, leaf in leaves)
    has_peers = distributed.is_available() and distributed.is_initialized()
    if (trains and own_scale.has_stepped) or (has_peers and any(id(x) in held for _, x in leaves)):
        _run_once(run, Delivery(own_scale.value, spreads=has_peers))
    else:
        _repeat(run, roots, trains)


def _leaves_behind(roots: list[Any]) -> list[tuple[Node, Tensor]]:
    _require_tensors(roots)
    return list(accumulators_behind(get_gradient_edge(r).node for r in roots if r.requires_grad))


def _is_weight(leaf: Tensor, held: set[int]) -> bool:
    return isinstance(leaf, nn.Parameter) or id(leaf) in held


def _run_once(run: Callable[[Delivery], bool], delivery: Delivery) -> None:
    finite = run(delivery)
    witness.after_step(skipped=not finite, scale=delivery.scale, hooks_see_scale=False)
    own_scale.end_pass(finite, delivery.reached)


def _repeat(run: Callable[[Delivery], bool], roots: list[Tensor], trains: bool) -> None:
    delivery = Delivery(1)
    for scale in _scales_to_try(roots):
        delivery.undo()
        delivery = Delivery(scale, can_undo=True)
        if run(delivery):
            if trains:
                own_scale.lower_to(scale)
            return
    witness.after_step(skipped=True, scale=1, can_fall=False)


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
    rest = (outputs, inputs, grad_outputs, True, *args[1:])
    kwargs.pop("retain_graph", None)
    for scale in _scales_to_try(roots):
        result = differentiate_scaled(original, scale, None, *rest, **kwargs)
        if are_finite(tree_leaves(result)):
            break
    return result


def _retain_grad(original: Any, tensor: Tensor) -> None:
    original(tensor)
    retaining[tensor] = None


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
