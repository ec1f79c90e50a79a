"""The loss scale that `--dtype fp16` keeps for a script without a GradScaler."""

import weakref

from torch import Tensor
from torch.optim import Optimizer

from mezzo._casting.ambient import ambient
from mezzo._config.policy import as_policy
from mezzo._config.settings import Settings
from mezzo._core import Dtype
from mezzo._extension import NARROW, native
from mezzo._masters.weights import weights_of
from mezzo.amp._diagnosis import witness
from mezzo.amp._summary import tally


class _OwnScale:
    def __init__(self) -> None:
        settings = Settings("O1", "fp16", as_policy(None), None, None, None, None)
        self._control = native.StepControl(settings.options(), 1)
        self._has_moved = True  # Since the last pass, which several optimizers may share.
        self.has_scaler = False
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

    def begin_pass(self) -> float:
        self._has_moved = False
        return self.value

    def update(self, check: native.GradientCheck, parameters: list[native.Parameter]) -> None:
        witness.after_step(skipped=not check.finite, scale=self.value, hooks_see_scale=False)
        if self._has_moved and (check.finite or self._control.stats().skipped):
            return
        self._has_moved = True
        # After a run of overflows the engine names the parameters at fault.
        self._control.set_parameters(0, [] if check.finite else parameters)
        self._control.update_scale(0, check)
        self._control.set_parameters(0, [])
        tally.scale = self.value
        self._control.end_step(0)

    def held_weights(self) -> set[int]:
        held = set()
        for optimizer in list(self.optimizers):
            for weight in weights_of(optimizer):
                _require_scalable(optimizer, weight)
                held.add(id(weight))
        return held


own_scale = _OwnScale()


def _require_scalable(optimizer: Optimizer, weight: Tensor) -> None:
    if not weight.requires_grad:
        return
    is_sharded = type(weight).__name__ == "DTensor" or hasattr(weight, "_is_flat_param")
    if is_sharded or weight.dtype in NARROW:
        kind = "are sharded, as by FSDP" if is_sharded else "have 16 bits"
        raise RuntimeError(
            f"mezzo.amp cannot scale the loss for fp16 by itself, because the weights of this "
            f"{type(optimizer).__name__} optimizer {kind}; use bf16, or mezzo.initialize"
        )
