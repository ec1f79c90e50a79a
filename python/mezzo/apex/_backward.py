"""Backward passes under apex's rules.

Note [Gradients between passes]
Each pass may have a scale of its own, and is checked on its own gradients. So the sums so far are
set aside while it runs, and afterwards its gradients are unscaled and added to them. Between
passes `.grad` is therefore the true gradient, in fp32 also for a 16-bit weight, and the engine
steps with a scale of 1. Only `delay_unscale` leaves it scaled.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mezzo._config.settings import Settings
from mezzo._extension import NARROW, native
from mezzo._masters.weights import weights_of, widen
from mezzo._modules.state import models_among
from mezzo._optim.rules import may_reevaluate
from mezzo._optim.state import find_state, state_of
from mezzo._train.loop import master_params
from mezzo._train.takeover import attach_optimizers, connect_models, require_attachable
from mezzo.apex._scaler import Scaler, unscaled_settings

_ATTRIBUTE = "_mezzo_apex"


class Stepper:
    """Replaces an optimizer's `step`, which it skips if a pass has overflowed."""

    _wrapped_by_lr_sched = True

    def __init__(self, optimizer: Optimizer) -> None:
        self.state = state_of(optimizer)
        self._engine_step = optimizer.step
        self.report: Callable[[str], None] = print
        self.overflow: tuple[native.GradientCheck, Scaler] | None = None
        self.delayed: tuple[float, Scaler] | None = None  # The scale that the gradients carry.
        self.stepped = False  # Since the last pass.
        self._masters_are_out = False

    def __call__(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        if closure is not None and not may_reevaluate(self.state.local_optimizer):
            with torch.enable_grad():
                loss = closure()
            self(**kwargs)
            return loss
        self.end_delay()
        try:
            if closure is not None:
                return self._engine_step(closure, **kwargs)
            return self._skip(*self.overflow) if self.overflow else self._engine_step(**kwargs)
        finally:
            self.overflow, self.stepped = None, True

    def _skip(self, check: native.GradientCheck, scaler: Scaler) -> None:
        state = self.state
        state.optimizer.__dict__["_opt_called"] = True  # Or a scheduler warns.
        state.control.update_scale(state.member, check)
        state.control.forget_gradients(state.member)
        self.report(f"Gradient overflow: step skipped. The loss scale is {scaler.loss_scale()}.")
        scaler.require_progress()

    def end_delay(self) -> None:
        if self.delayed is not None:
            scale, scaler = self.delayed
            _conclude([self], {}, scale, scaler)

    def scan(self) -> native.GradientCheck:
        return self.state.control.scan(self.state.member)

    def weights(self) -> list[torch.Tensor]:
        return weights_of(self.state.optimizer)

    def has_master(self, weight: torch.Tensor) -> bool:
        return weight.dtype in NARROW and self.state.settings.exact

    def is_plain(self) -> bool:
        """Whether it has neither masters nor scaled gradients."""
        return self.delayed is None and not any(map(self.has_master, self.weights()))

    def master_params(self) -> list[torch.Tensor]:
        if self.delayed is not None or self.is_plain():
            return self.weights()
        self._masters_are_out = True
        return master_params(self.state.optimizer)

    def share_gradients(self) -> None:
        """A script may keep the list of masters, and expects their gradients in it."""
        if self._masters_are_out:
            for weight, master in zip(self.weights(), self.master_params(), strict=True):
                master.grad = weight.grad

    def sums(self) -> dict[torch.Tensor, torch.Tensor]:
        """The gradients that the next pass adds to. A step uses up those of masters."""
        weights = self.weights()
        if self.stepped:
            holders = [None if self.has_master(weight) else weight for weight in weights]
        elif self._masters_are_out and any(weight.grad is not None for weight in weights):
            holders = [*self.master_params()]
        else:
            holders = [*weights]
        pairs = zip(weights, holders, strict=True)
        return {w: h.grad for w, h in pairs if h is not None and h.grad is not None}


def find_stepper(optimizer: Optimizer) -> Stepper | None:
    return optimizer.__dict__.get(_ATTRIBUTE)


def require_preparable(optimizer: Optimizer) -> None:
    if find_stepper(optimizer) is None and find_state(optimizer) is not None:
        raise ValueError(
            f"this {type(optimizer).__name__} optimizer has been through mezzo.initialize; "
            f"use mezzo.scale_loss with it, or make a new one"
        )


def prepare(
    optimizer: Optimizer, modules: Sequence[nn.Module] = (), settings: Settings | None = None
) -> Stepper:
    """Gives `optimizer` to the engine, unless that was done before."""
    require_preparable(optimizer)
    stepper = find_stepper(optimizer)
    if stepper is None:
        if settings is None:  # Otherwise the caller has checked, before it changed the model.
            settings = unscaled_settings()
            require_attachable(optimizer, settings)
        attach_optimizers([optimizer], list(modules), settings)
        stepper = optimizer.__dict__[_ATTRIBUTE] = optimizer.__dict__["step"] = Stepper(optimizer)
    elif modules:
        connect_models([optimizer], models_among(modules))
    return stepper


@contextlib.contextmanager
def scaled_pass(
    loss: torch.Tensor, steppers: list[Stepper], scaler: Scaler, *, delay: bool = False
) -> Iterator[torch.Tensor]:
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"loss must be a tensor, but got {type(loss).__name__}")
    scale = scaler.loss_scale()
    if scale == 1 and not scaler.dynamic and all(stepper.is_plain() for stepper in steppers):
        yield widen(loss)
        return
    sums = _begin(steppers, scale, scaler, delay=delay)
    try:
        yield widen(loss) * scale
    except BaseException:
        if not delay:
            _unscale(steppers, sums, scale)
        raise
    if not delay:
        _conclude(steppers, sums, scale, scaler)


@torch.no_grad()
def _begin(
    steppers: list[Stepper], scale: float, scaler: Scaler, *, delay: bool
) -> dict[torch.Tensor, torch.Tensor]:
    """Returns the sums that it has set aside. Around a delay they stay, under the new scale."""
    aside: dict[torch.Tensor, torch.Tensor] = {}
    seen: set[torch.Tensor] = set()
    for stepper in steppers:
        stepper.state.synchronize()
        sums = stepper.sums()
        stays = delay or stepper.delayed is not None
        factor = scale / (1 if stepper.delayed is None else stepper.delayed[0])
        for weight in (weight for weight in stepper.weights() if weight not in seen):
            seen.add(weight)
            total, weight.grad = sums.get(weight), None
            if weight.requires_grad and weight.grad_dtype is None:
                weight.grad_dtype = weight.dtype  # What DistributedDataParallel counts on.
            if total is not None and stays:
                total = total if factor == 1 else total * factor
                weight.grad = total.to(weight.grad_dtype or total.dtype)
            elif total is not None:
                aside[weight] = total
        if stepper.delayed is None:  # Such as an overflow in gradients that have been cleared.
            stepper.state.control.forget_gradients(stepper.state.member)
        stepper.delayed, stepper.stepped = (scale, scaler), False
    return aside


def _conclude(
    steppers: list[Stepper], sums: dict[torch.Tensor, torch.Tensor], scale: float, scaler: Scaler
) -> None:
    check = min((stepper.scan() for stepper in steppers), key=lambda found: found.finite)
    _unscale(steppers, sums, scale)
    scaler.update(check, [p for stepper in steppers for p in stepper.state.parameters])
    for stepper in steppers:
        if not check.finite:
            stepper.overflow = (check, scaler)
        stepper.share_gradients()


def _unscale(steppers: list[Stepper], sums: dict[torch.Tensor, torch.Tensor], scale: float) -> None:
    """Under autograd, since after `create_graph=True` a gradient's own gradient is scaled too."""
    for weight in dict.fromkeys(weight for stepper in steppers for weight in stepper.weights()):
        new, total = weight.grad, sums.pop(weight, None)
        if new is not None:
            # A view may be of a bucket that DistributedDataParallel fills again, and a graph
            # may have saved the gradient.
            is_shared = new._is_view() or new.requires_grad
            new = widen(new.clone() if is_shared else new).div_(scale)
            total = new if total is None else total + new if new.is_sparse else new.add_(total)
        if total is None:
            continue
        if weight.grad_dtype in NARROW:
            weight.grad_dtype = None
        weight.grad = total
    for stepper in steppers:
        stepper.delayed = None
