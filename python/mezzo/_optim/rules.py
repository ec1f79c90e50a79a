"""The step of SGD, Adam and AdamW, on the part of the weights that this process updates."""

import types
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Adam

from mezzo._extension import native
from mezzo._masters import weights as _weights

if TYPE_CHECKING:
    from mezzo._optim.state import OptimizerState


def step(state: "OptimizerState", check: native.GradientCheck) -> None:
    optimizer, updater = state.optimizer, state.updater
    is_adam = isinstance(updater, Adam)
    if updater is optimizer and not state.shards:
        state.control.fused_step(state.member, check, optimizer, is_adam)
        return
    # In order: to save a whole checkpoint, each rank gathers the moments in that of its own state.
    own = (state.weights[index] for index in state.own_indices())
    entries = {weight: _local_parts(updater.state.get(weight, {})) for weight in own}
    groups = [
        group | {"params": [weight if weight in entries else None for weight in group["params"]]}
        for group in optimizer.param_groups
    ]
    local = types.SimpleNamespace(param_groups=groups, state=entries)
    state.control.fused_step(state.member, check, local, is_adam)
    for weight, entry in entries.items():
        for key, value in entry.items():
            stored = updater.state[weight]
            if value is not _weights.local_part(stored.get(key)):
                stored[key] = value if key == "step" else _placed_like(weight, value)


def _local_parts(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: _weights.local_part(value) for key, value in entry.items()}


def _placed_like(weight: Any, moment: torch.Tensor) -> Any:
    """The state of a shard is sharded too, so that a checkpoint can be cut anew."""
    if not _weights.is_sharded(weight):
        return moment
    return type(weight)(moment, weight._spec, requires_grad=False)
