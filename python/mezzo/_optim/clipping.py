"""Gives torch's functions for clipping the true gradients. See Note [Clipping by hand].

Scripts import those functions by name before mezzo could wrap them. All of them sort their
gradients by device through one private function, and then work on what that returns.
"""

import weakref
from typing import Any

import torch

from mezzo._compat import patching, table
from mezzo._extension import native
from mezzo._optim.state import OptimizerState

_scaling: weakref.WeakSet[OptimizerState] = weakref.WeakSet()


def guard_clipping(state: OptimizerState) -> None:
    """For an optimizer with a loss scale."""
    _scaling.add(state)
    wrappers = {"_group_tensors_by_device_and_dtype": _group_true_gradients}
    patching.install(table.CLIPPING, lambda: wrappers, lambda *_: False)


def _group_true_gradients(original: Any, lists: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _scaling and not torch.compiler.is_compiling():
        given = {id(tensor) for tensors in lists for tensor in tensors}
        true: dict[int, torch.Tensor | None] = {}
        for state in list(_scaling):
            true |= _unscale(state, given)
        lists = [[true.get(id(tensor), tensor) for tensor in tensors] for tensors in lists]
    return original(lists, *args, **kwargs)


def _unscale(state: OptimizerState, given: set[int]) -> dict[int, torch.Tensor | None]:
    """Most are unscaled in place. Returns those of fp16 weights, by the ids of the scaled ones."""
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
    own = [p for w, p in zip(state.weights, state.parameters, strict=True) if id(w.grad) in given]
    if own:
        state.control.adopt_gradients(state.member)
    if any(parameter.pending_scale != 1 for parameter in own):
        pairs += zip(state.weights, state.control.master_params(state.member), strict=True)
    others = [p for p in state.bystanders.parameters if id(p.weight.grad) in given]
    pairs += zip((p.weight for p in others), native.unscale(others), strict=True)
    return {id(w.grad): master.grad for w, master in pairs if w.dtype == torch.float16}
