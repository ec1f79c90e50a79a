"""The step of any optimizer: its own code, on fp32 stand-ins for the 16-bit weights."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import LBFGS, Optimizer

from mezzo._extension import NARROW, native
from mezzo._masters import weights as _weights

if TYPE_CHECKING:
    from mezzo._optim.state import OptimizerState

# At O3 these are stored as the fused step stores them. Other state stays in fp32.
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")


class _OverflowError(Exception):
    pass


def descends_from_torch(optimizer: Optimizer) -> bool:
    """Whether its state is laid out by one of the optimizers in `torch.optim`."""
    bases = (cls for cls in type(optimizer).__mro__ if cls is not Optimizer)
    return any(cls.__module__.startswith("torch.optim.") for cls in bases)


def may_reevaluate(optimizer: Optimizer) -> bool:
    """Whether its step may call a closure more than once."""
    return isinstance(optimizer, LBFGS) or not type(optimizer).__module__.startswith("torch.optim.")


def step(state: "OptimizerState", check: native.GradientCheck, kwargs: dict[str, Any]) -> Any:
    own = state.own_indices()
    caller = native.leave_regions()  # An optimizer's own products are not the model's.
    try:
        _lend(state, own, check.clip)
        result = state.original_step(**kwargs)
        state.control.copy_back_master_params(state.member)
    finally:
        caller.restore()
        _seat_weights(state, own)
    _narrow_moments(state)
    return result


def step_with_closure(
    state: "OptimizerState", closure: Callable[[], Any], kwargs: dict[str, Any]
) -> Any:
    """The weights may move between evaluations, so an overflow in any of them undoes the step."""
    optimizer, own = state.updater, state.own_indices()
    caller = native.ThreadState.capture()
    with torch.enable_grad():
        first_loss = closure()
    check = _inspect(state)
    unused_losses = [first_loss]

    def evaluate() -> Any:
        nonlocal check
        if unused_losses:
            return unused_losses.pop()
        state.control.copy_back_master_params(state.member)
        _seat_weights(state, own)
        inner = caller.resume()
        try:
            with torch.enable_grad():
                loss = closure()
        finally:
            inner.restore()
        check = _inspect(state)
        if not check.finite:
            raise _OverflowError
        _lend(state, own, check.clip)
        return loss

    result = first_loss
    if check.finite:
        pairs = zip(state.weights, state.parameters, strict=True)
        values = [(p, p.value().clone()) for weight, p in pairs if weight.requires_grad]
        states = {weight: copy.deepcopy(entry) for weight, entry in optimizer.state.items()}
        try:
            result = step(state, check, {"closure": evaluate, **kwargs})
        except _OverflowError:
            for parameter, value in values:
                parameter.load(value)
            optimizer.state.clear()
            optimizer.state.update(states)
    state.control.update_scale(state.member, check)
    return result


def _inspect(state: "OptimizerState") -> native.GradientCheck:
    state.localize_gradients()
    return state.control.scan(state.member, state.ranks.measure())


def _seat(optimizer: Optimizer, tensors: Sequence[torch.Tensor]) -> None:
    """Puts `tensors` in the places of the optimizer's parameters, and hands them their state."""
    remaining = iter(tensors)
    for group in optimizer.param_groups:
        places = group["params"]  # Changed in place: LBFGS keeps this very list.
        for index, old in enumerate(places):
            places[index] = new = next(remaining)
            if new is not old and old in optimizer.state:
                optimizer.state[new] = optimizer.state.pop(old)


def _seat_weights(state: "OptimizerState", own: list[int]) -> None:
    _seat(state.updater, [state.weights[index] for index in own])


def _lend(state: "OptimizerState", own: list[int], clip: float) -> None:
    optimizer = state.updater
    # State has 16 bits at O3, or if the optimizer made it from weights that had. But another
    # library's optimizer may keep it so on purpose.
    entries = optimizer.state.values() if descends_from_torch(optimizer) else ()
    narrow = [(entry, key) for entry in entries for key in entry if _is_narrow(entry[key])]
    wide = native.widen_all([entry[key] for entry, key in narrow])
    for (entry, key), tensor in zip(narrow, wide, strict=True):
        entry[key] = tensor
    _place_counters(optimizer)
    lent = native.expose_master_params([state.parameters[index] for index in own], clip)
    stand_ins = []
    for index, stand_in in zip(own, lent, strict=True):
        weight = state.weights[index]
        # A shard has fp32 already, and its gradient has just been unscaled in place.
        stand_ins.append(weight if _weights.is_sharded(weight) else stand_in)
        vars(stand_ins[-1]).update(vars(weight))  # Such as a multiplier of the learning rate.
    _seat(optimizer, stand_ins)


def _is_narrow(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in NARROW


def _place_counters(optimizer: Optimizer) -> None:
    """mezzo's fused step counts on the CPU, and torch's on the weight's device."""
    for group in optimizer.param_groups if descends_from_torch(optimizer) else ():
        for weight in group["params"] if group.get("fused") or group.get("capturable") else ():
            entry = optimizer.state.get(weight, {})
            if isinstance(entry.get("step"), torch.Tensor):
                entry["step"] = entry["step"].to(weight.device)


def _narrow_moments(state: "OptimizerState") -> None:
    optimizer = state.updater
    if state.settings.exact or not descends_from_torch(optimizer):
        return
    places, roundings = [], []
    for index, parameter in enumerate(state.parameters):
        entry = optimizer.state.get(parameter.weight, {})
        for number, key in enumerate(_MOMENTS, start=1):
            wide = entry.get(key)
            if wide is None or wide.dtype == parameter.moment_type or wide.is_sparse:
                continue
            narrow = torch.empty_like(wide, dtype=parameter.moment_type)
            noise_key = state.control.noise_key(state.member, index + (number << 32))
            places.append((entry, key))
            roundings.append((wide, narrow, noise_key))
    native.round_at_random(roundings)
    for (entry, key), (_, narrow, _) in zip(places, roundings, strict=True):
        entry[key] = narrow
