"""Clipping as a trainer asks for it: at once, and of the true gradients."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch.optim import Optimizer

from mezzo._extension import native
from mezzo._masters.weights import is_sharded, weights_of
from mezzo._optim.state import OptimizerState, state_of
from mezzo._train.loop import master_params

# Those that no optimizer holds are left out: nothing keeps track of their gradients' scale.
_Weights: TypeAlias = torch.Tensor | Iterable[torch.Tensor]


def clip_norm(
    optimizers: Sequence[Optimizer], weights: _Weights, limit: float, norm_type: float = 2
) -> torch.Tensor:
    """Returns the norm before clipping. Gradients that have overflowed are left to the step."""
    chosen = _as_weights(optimizers, weights)
    held = _parameters_of(optimizers, chosen)
    if float(norm_type) == 2:
        norm = torch.tensor(math.hypot(*(_l2_norm(state, own) for state, own in held.items())))
    else:
        norm = _other_norm(_unscaled(optimizers, chosen), norm_type)
    if limit < norm.item() < math.inf:
        native.clip_gradients([p for own in held.values() for p in own], norm.item(), limit)
    return norm.to(next(iter(chosen), norm).device)


def _l2_norm(state: OptimizerState, parameters: list[native.Parameter]) -> float:
    """By the step's own scan, which unscales as it reads. torch's norm would have 16 bits."""
    if not state.shards:
        return native.gradient_norm(parameters)
    state.control.adopt_gradients(state.member)
    return state.ranks.norm(parameters)


def _other_norm(weights: list[torch.Tensor], norm_type: float) -> torch.Tensor:
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    norm: Any = torch.nn.utils.get_total_norm(gradients, norm_type)
    whole: torch.Tensor = norm.full_tensor() if is_sharded(norm) else norm
    return whole.float()


def clip_value(optimizers: Sequence[Optimizer], weights: _Weights, limit: float) -> None:
    torch.nn.utils.clip_grad_value_(_unscaled(optimizers, _as_weights(optimizers, weights)), limit)


def _as_weights(optimizers: Sequence[Optimizer], given: _Weights) -> set[torch.Tensor]:
    """The caller may name a weight by its entry in `master_params`."""
    chosen = {given} if isinstance(given, torch.Tensor) else set(given)
    if all(isinstance(tensor, torch.nn.Parameter) for tensor in chosen):
        return chosen
    for optimizer in optimizers:
        pairs = zip(weights_of(optimizer), master_params(optimizer), strict=True)
        chosen |= {weight for weight, master in pairs if master in chosen}
    return chosen


def _unscaled(optimizers: Sequence[Optimizer], chosen: set[torch.Tensor]) -> list[torch.Tensor]:
    masters: dict[torch.Tensor, torch.Tensor] = {}
    for optimizer in optimizers:
        if not chosen.isdisjoint(weights := weights_of(optimizer)):
            masters.update(zip(weights, master_params(optimizer), strict=True))
    return [master for weight, master in masters.items() if weight in chosen]


def _parameters_of(
    optimizers: Sequence[Optimizer], chosen: set[torch.Tensor]
) -> dict[OptimizerState, list[native.Parameter]]:
    """A weight that several optimizers hold goes with the first."""
    held, left = {}, set(chosen)
    for state in map(state_of, optimizers):
        state.synchronize()
        pairs = zip(state.weights, state.parameters, strict=True)
        if own := {weight: parameter for weight, parameter in pairs if weight in left}:
            held[state] = list(own.values())
            left -= own.keys()
    return held
