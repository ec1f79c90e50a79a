"""The loss scale that `--dtype fp16` keeps for a script without a GradScaler."""

import warnings
import weakref
from collections.abc import Collection, Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from mezzo._casting.ambient import ambient
from mezzo._config.policy import as_policy
from mezzo._config.settings import Settings
from mezzo._core import Dtype
from mezzo._extension import NARROW, native
from mezzo._masters.weights import find_parameter, is_sharded, weights_of
from mezzo._optim.outsiders import leads_to_mezzo
from mezzo.amp._summary import tally


def values_of(gradient: Tensor) -> Tensor:
    return (gradient._values() if gradient.is_sparse else gradient).detach()


class OwnScale:
    def __init__(self) -> None:
        settings = Settings("O1", "fp16", as_policy(None), None, None, None, None)
        self._control = native.StepControl(settings.options(), 1)
        # The leaves whose `.grad` an overflow has spoilt, each with a weak reference to that.
        self._spoilt = WeakIdKeyDictionary()
        self._skipped_before = 0  # The count of skipped steps at the last overflow.
        self.has_scaler = False
        self.has_stepped = False
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    @property
    def is_on(self) -> bool:
        return ambient.dtype == Dtype.fp16 and not self.has_scaler

    @property
    def is_needed(self) -> bool:
        """A step may begin before the first region, which its closure then enters."""
        return self.is_on and Dtype.fp16 in tally.types

    @property
    def value(self) -> float:
        return self._control.stats().loss_scale

    def lower_to(self, scale: float) -> None:
        self._control.restore(native.ControlState(self._control.state() | {"scale": scale}))
        tally.scale = self.value

    def end_pass(self, finite: bool, leaves: Collection[Tensor]) -> None:
        # After a run of overflows the engine names the parameters at fault.
        self._control.set_parameters(
            0, [] if finite else list(filter(None, map(find_parameter, leaves)))
        )
        self._control.update_scale(0, native.GradientCheck(finite=finite))
        self._control.set_parameters(0, [])
        tally.scale = self.value
        if not finite:
            self._skipped_before = tally.skipped
        for leaf in () if finite else leaves:
            if leaf.grad is not None:
                values_of(leaf.grad).nan_to_num_(0, 0, 0)
                self._spoilt[leaf] = weakref.ref(leaf.grad)
        self._control.end_step(0)

    def is_spoilt(self, leaf: Tensor) -> bool:
        return leaf in self._spoilt and leaf.grad is not None and self._spoilt[leaf]() is leaf.grad

    def show_overflows(self, weights: Iterable[Tensor]) -> None:
        """To a step, which will then be skipped."""
        for weight in weights if self._spoilt else ():
            if self.is_spoilt(weight) and weight.grad is not None:
                values_of(weight.grad).fill_(torch.nan)
            self._spoilt.pop(weight, None)

    def warn_of_unused_overflow(self) -> None:
        """Its gradients have been cleared with no step, so the script has used them by itself."""
        cleared = [leaf for leaf in self._spoilt if not self.is_spoilt(leaf)]
        for leaf in cleared:
            del self._spoilt[leaf]
        if cleared and tally.skipped == self._skipped_before:
            warnings.warn(
                "a backward pass has overflowed in fp16, and no step was skipped for it, so the "
                "script has seen zeros among its gradients. The loss scale is lower now. If each "
                "pass has to be right, use bf16",
                stacklevel=1,
            )

    def held_weights(self) -> set[int]:
        held = set()
        for optimizer in list(self.optimizers):
            for weight in () if leads_to_mezzo(optimizer) else weights_of(optimizer):
                _require_scalable(optimizer, weight)
                held.add(id(weight))
        return held


def _require_scalable(optimizer: Optimizer, weight: Tensor) -> None:
    is_shard = is_sharded(weight) or hasattr(weight, "_is_flat_param")
    if weight.requires_grad and (is_shard or weight.dtype in NARROW):
        kind = "are sharded, as by FSDP" if is_shard else "have 16 bits"
        raise RuntimeError(
            f"mezzo.amp cannot scale the loss for fp16 by itself, because the weights of this "
            f"{type(optimizer).__name__} optimizer {kind}; use bf16, or mezzo.initialize"
        )


own_scale = OwnScale()
