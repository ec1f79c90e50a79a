"""Adds to torch's `GradScaler`, whose scale, skips and state dicts stay its own."""

import warnings
import weakref
from typing import Any

import torch
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from mezzo._casting.ambient import ambient
from mezzo._compat import marks, patching, table
from mezzo._config.loss_scale import LossScale
from mezzo._masters.weights import weights_of
from mezzo._pickles import public_in
from mezzo.amp import _models, _steps
from mezzo.amp._diagnosis import witness
from mezzo.amp._own_scale import own_scale
from mezzo.amp._summary import tally

_FLOOR = LossScale().min_scale
_warned: weakref.WeakSet[torch.amp.GradScaler] = weakref.WeakSet()


@marks.constant
def _note_scaler() -> bool:
    own_scale.has_scaler = True
    return True


@marks.passes_through
def _scale(original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    if scaler.is_enabled():
        _note_scaler()
    return original(scaler, *args, **kwargs)


@marks.breaks_graph
def _step(original: Any, scaler: Any, /, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    steps = tally.steps
    if scaler.is_enabled() and _should_unscale(scaler, optimizer):
        scaler.unscale_(optimizer)
    with _steps.under(scaler):
        result = original(scaler, optimizer, *args, **kwargs)
    if not scaler.is_enabled():
        return result
    found = scaler._found_inf_per_device(optimizer).values()
    # Otherwise the host knows nothing yet, and must not wait for the GPU.
    if tally.steps == steps or all(each.is_cpu for each in found):
        skipped = any(map(bool, found))
        if tally.steps == steps:
            _steps.end_step(optimizer, skipped=skipped)
        if skipped:
            _after_skip(scaler)
    return result


def _should_unscale(scaler: Any, optimizer: Optimizer) -> bool:
    """With `fused=True` torch would leave that to its own step, which on a CPU is the slower."""
    return (
        scaler._per_optimizer_states[id(optimizer)]["stage"] is OptState.READY
        and all(weight.is_cpu for weight in weights_of(optimizer))
        and _steps.can_fuse(optimizer)
    )


def _after_skip(scaler: Any) -> None:
    scale = scaler.get_scale()
    witness.after_step(skipped=True, scale=scale)
    if scale <= _FLOOR and scaler not in _warned:
        _warned.add(scaler)
        warnings.warn(
            f"the gradients are NaN or infinite at the lowest loss scale ({scale:g}), so scaling "
            f"cannot cure this, and the steps are skipped. To find the op at fault, run "
            f"`python -m mezzo.amp --diagnose report.html` with this script",
            stacklevel=5,
        )


@marks.breaks_graph
def _update(original: Any, scaler: Any, /, new_scale: Any = None) -> None:
    original(scaler, new_scale)
    if not scaler.is_enabled():
        return
    if new_scale is None:
        scaler._scale.clamp_(min=_FLOOR)
    tally.scale = scaler._scale
    _models.end_iteration()
    witness.forget_calls()


def install() -> None:
    patching.require(table.AMP_SCALER)
    wrappers: dict[str, patching.Wrapper] = {"scale": _scale, "step": _step, "update": _update}
    patching.install(table.AMP_SCALER, lambda: wrappers, lambda *_: True)


@public_in("mezzo.amp")
class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, with a floor on its scale, the fused step and clean skipped steps.

    It takes torch's arguments, and the state dict of either loads into the other.

    Example:
        scaler = amp.GradScaler("cpu")
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    """

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """As torch's. A skipped step also puts back the statistics of BatchNorm."""
        if ambient.policy is not None:
            return super().step(optimizer, *args, **kwargs)
        patching.require(table.AMP_SCALER)
        return _step(torch.amp.GradScaler.step, self, optimizer, *args, **kwargs)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """As torch's, but overflows never take the scale below 2**-14."""
        if ambient.policy is not None:
            return super().update(new_scale)
        return _update(torch.amp.GradScaler.update, self, new_scale)
