"""`restore`: the way back from `initialize`."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, overload

import torch
from torch import nn
from torch.optim import Optimizer

from mezzo._extension import NARROW, native
from mezzo._masters.flat_weights import kept_flat
from mezzo._masters.gradient_hooks import give_hooks_back
from mezzo._masters.weights import (
    own_buffers,
    own_weights,
    owner_of,
    parameter_of,
    weights_of,
    widen,
)
from mezzo._modules.attaching import detach_module
from mezzo._modules.state import models_among
from mezzo._optim.moments import decoded_moments
from mezzo._optim.rules import descends_from_torch
from mezzo._optim.state import OptimizerState, find_state, inner_optimizer
from mezzo._parallel import STRATEGIES
from mezzo._pickles import public_in
from mezzo._train.arguments import listed
from mezzo._train.initialize import Models, Optimizers
from mezzo._train.takeover import give_back
from mezzo._train.transaction import change_together


@overload
def restore(models: Models, optimizers: None = None) -> Models: ...
@overload
def restore(models: Models, optimizers: Optimizers) -> tuple[Models, Optimizers]: ...
@public_in("mezzo")
def restore(models: Any, optimizers: Any = None) -> Any:
    """Makes plain fp32 PyTorch objects of initialized models and optimizers, in place.

    Each weight gets the exact value of its master, and each gradient loses the loss scale. If it
    raises an error, it has changed nothing.

    Args:
        models: A `torch.nn.Module`, or a list of them.
        optimizers: An optimizer of their parameters, or a list of them. An initialized optimizer
            that trains only these models is restored too if you leave it out.

    Returns:
        `(models, optimizers)` as they were passed, or `models` alone if there are no optimizers.

    Example:
        model, optimizer = mezzo.restore(model, optimizer)
        torch.save(model, "model.pt")
    """
    roots = listed(models, nn.Module, "models")
    given = [] if optimizers is None else listed(optimizers, Optimizer, "optimizers")
    modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
    for strategy in STRATEGIES:
        strategy.check_restoring(modules)
    weights: set[torch.Tensor] = {
        weight for module in modules for weight in own_weights(module).values()
    }
    states = _states_of(list(map(inner_optimizer, given)), modules, weights)
    for state in states:
        state.control.await_check()  # It corrects the counts of steps.
        state.synchronize()
        state.control.adopt_gradients(state.member)
    weights.update(*(state.weights for state in states))
    parameters = [parameter_of(weight, exact=True) for weight in weights]
    trainers = models_among(modules)
    others = {state for model in trainers for state in model.optimizers} - states
    # Tensors outside the models whose gradients have got the loss scale from them.
    reached = {p for state in states for p in state.bystanders.reached if owner_of(p) is None}
    released = {*parameters, *(p for p in reached if p.weight.dtype not in NARROW)}
    released = released.difference(*(state.parameters for state in others))
    held = (each for state in states for each in (state.optimizer, state.local_optimizer))
    plain = list({*map(inner_optimizer, given), *held})

    def change(retyping: native.Retyping) -> None:
        for optimizer in plain:
            _widen_state(optimizer)
        with kept_flat(modules):
            retyping.widen(parameters, list(released))
        for state in states:
            give_back(state)
        for module in modules:
            detach_module(module)
            module._buffers.update({name: widen(b) for name, b in _narrow_buffers(module)})
        for holder in (*modules, *plain):
            _drop_traces(holder)

    change_together(change, modules, plain)
    for model in trainers:
        model.optimizers -= states
    for state in states:
        state.control.set_parameters(state.member, [])  # Its peers may go on.
    for weight in weights:
        give_hooks_back(weight)
    return models if optimizers is None else (models, optimizers)


def _states_of(
    given: Sequence[Optimizer], modules: Iterable[nn.Module], weights: set[torch.Tensor]
) -> set[OptimizerState]:
    """Of the given optimizers, and of the others that would have nothing left to do."""

    def trains_another_model(state: OptimizerState) -> bool:
        pairs = zip(state.weights, state.parameters, strict=True)
        return any(weight not in weights and owner_of(p) is not None for weight, p in pairs)

    states = {state for state in map(find_state, given) if state is not None}
    if (shared := next(filter(trains_another_model, states), None)) is not None:
        raise ValueError(
            f"the {type(shared.optimizer).__name__} optimizer also trains weights of another "
            f"model; pass that model too, or leave the optimizer out"
        )
    others = (s for model in models_among(modules) for s in model.optimizers if s.is_alive)
    ours = (state for state in others if not weights.isdisjoint(state.weights))
    return states | {state for state in ours if not trains_another_model(state)}


def _narrow_buffers(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Such as those that a parametrization has made in the type of its weight."""
    buffers = own_buffers(module).items()
    return [(name, b) for name, b in buffers if b.dtype in NARROW and type(b) is torch.Tensor]


def _widen_state(optimizer: Optimizer) -> None:
    """Another library's optimizer may have chosen the types of its state on purpose."""
    for weight in weights_of(optimizer):
        entry = optimizer.state.get(weight)
        for key, moment in decoded_moments(weight, entry).items():
            optimizer.state[weight][key] = moment
        for key, value in entry.items() if isinstance(entry, dict) else ():
            is_narrow = isinstance(value, torch.Tensor) and value.dtype in NARROW
            if is_narrow and (descends_from_torch(optimizer) or native.has_master(value)):
                optimizer.state[weight][key] = value.float()


def _drop_traces(holder: object) -> None:
    """The hooks and methods that any part of mezzo has put on a module or an optimizer."""
    for name, value in list(vars(holder).items()):
        if name.startswith("_mezzo") or (hasattr(type(holder), name) and _is_ours(value)):
            del vars(holder)[name]
        elif name.endswith("hooks") and isinstance(value, dict):
            for key in [key for key, hook in value.items() if _is_ours(hook)]:
                del value[key]
                for options in ("with_kwargs", "always_called"):
                    vars(holder).get(f"{name}_{options}", {}).pop(key, None)


def _is_ours(function: object) -> bool:
    if isinstance(function, functools.partial):
        return _is_ours(function.func)
    function = vars(function).get("hook", function) if hasattr(function, "hook") else function
    return str(getattr(function, "__module__", "")).partition(".")[0] == "mezzo"
