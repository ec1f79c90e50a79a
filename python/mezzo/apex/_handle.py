"""apex's first interface, which is told of no model and so casts all ops on its thread."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from mezzo._regions import autocast
from mezzo._train.arguments import listed
from mezzo.apex import _backward, _casts
from mezzo.apex._levels import POLICY
from mezzo.apex._scaler import Scaler, unscaled_settings


class Handle:
    def __init__(self, *, enabled: bool, loss_scale: float | str) -> None:
        self._loss_scale = loss_scale
        self._default_scaler = Scaler(loss_scale)
        self._exits = contextlib.ExitStack()
        self._active = enabled
        if enabled:
            self._exits.enter_context(autocast("fp16", POLICY))
            self._exits.callback(_casts.patched.clear)
            _casts.patched.set()

    def is_active(self) -> bool:
        return self._active

    def scale_loss(
        self, loss: torch.Tensor, optimizer: Optimizer
    ) -> contextlib.AbstractContextManager[torch.Tensor]:
        return self._scaled_pass(loss, optimizer, self._default_scaler)

    def wrap_optimizer(self, optimizer: Optimizer, num_loss: int = 1) -> "WrappedOptimizer":
        return WrappedOptimizer(
            optimizer, self, [Scaler(self._loss_scale) for _ in range(num_loss)]
        )

    def _scaled_pass(
        self, loss: torch.Tensor, optimizer: Optimizer, scaler: Scaler
    ) -> contextlib.AbstractContextManager[torch.Tensor]:
        if not self._active:
            return contextlib.nullcontext(loss)
        optimizers = listed(optimizer, Optimizer, "optimizer")
        steppers = [_backward.prepare(each, (), unscaled_settings("O1")) for each in optimizers]
        return _backward.scaled_pass(loss, steppers, scaler)

    def _disable_casts(self) -> contextlib.AbstractContextManager[None]:
        return _casts.disable_casts() if self._active else contextlib.nullcontext()

    def _clear_cache(self) -> None:
        """mezzo checks a cached cast before each use, so there is never a stale one to clear."""

    def _deactivate(self) -> None:
        self._active = False
        self._exits.close()


class WrappedOptimizer:
    """An optimizer with one scaler for each of the losses of a step, in their order."""

    def __init__(self, optimizer: Optimizer, handle: Handle, scalers: list[Scaler]) -> None:
        self._optimizer = optimizer
        self._handle = handle
        self._scalers = scalers
        self._losses = 0

    @contextlib.contextmanager
    def scale_loss(self, loss: torch.Tensor) -> Iterator[torch.Tensor]:
        scaler = self._scalers[self._losses % len(self._scalers)]
        with self._handle._scaled_pass(loss, self._optimizer, scaler) as scaled:
            yield scaled
        self._losses += 1

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self._losses = 0
        return self._optimizer.step(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_optimizer"), name)
