"""A loss scale that belongs to a loss, as apex's do, and moves after each backward pass."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

from mezzo._config.loss_scale import LossScale, as_loss_scale
from mezzo._config.policy import as_policy
from mezzo._config.settings import Settings
from mezzo._extension import native
from mezzo.apex import _missing

_NO_FLOOR = 2.0**-126  # The end of float32's normal numbers.


def unscaled_settings(level: str = "O2") -> Settings:
    """For an optimizer whose gradients are true ones by the time that the engine sees them."""
    return Settings(level, "fp16", as_policy(None), None, as_loss_scale(1), None, None)


class Scaler:
    """The engine's scaler, apart from any optimizer. The names with an underscore are apex's."""

    def __init__(
        self,
        loss_scale: float | str,
        init_scale: float = 2.0**16,
        scale_factor: float = 2.0,
        scale_window: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        self.dynamic = isinstance(loss_scale, str) and loss_scale.lower() == "dynamic"
        if not self.dynamic:
            self._start(as_loss_scale(loss_scale))
            return
        floor = min_loss_scale or _NO_FLOOR
        if floor > max_loss_scale:
            raise ValueError(
                f"min_loss_scale ({min_loss_scale}) is above max_loss_scale ({max_loss_scale})"
            )
        settings = LossScale(
            min(max(init_scale, floor), max_loss_scale),
            growth_factor=scale_factor,
            growth_interval=scale_window,
            min_scale=floor,
            max_scale=max_loss_scale,
        )
        self._start(settings)

    def _start(self, settings: LossScale | None) -> None:
        options = dataclasses.replace(unscaled_settings(), loss_scale=settings).options()
        self._control = native.StepControl(options, 1)

    def loss_scale(self) -> float:
        return self._control.stats().loss_scale

    @property
    def _loss_scale(self) -> float:
        return self.loss_scale()

    @_loss_scale.setter
    def _loss_scale(self, scale: float) -> None:
        self.restore(Saved(float(scale), self._unskipped))

    @property
    def _unskipped(self) -> int:
        return int(self._control.state()["clean_steps"])

    def update(self, check: native.GradientCheck, parameters: list[native.Parameter]) -> None:
        # After a run of overflows the engine names the parameters at fault.
        self._control.set_parameters(0, [] if check.finite else parameters)
        self._control.update_scale(0, check)
        self._control.set_parameters(0, [])

    def require_progress(self) -> None:
        self._control.end_step(0)

    def save(self) -> dict[str, Any]:
        return {"loss_scale": self.loss_scale(), "unskipped": self._unskipped}

    def restore(self, saved: "Saved") -> None:
        if not self.dynamic:
            self._start(as_loss_scale(saved.scale))
        changes = {"scale": saved.scale, "clean_steps": saved.unskipped, "skips_at_floor": 0}
        self._control.restore(native.ControlState(self._control.state() | changes))


@dataclasses.dataclass(frozen=True)
class Saved:
    """A state that any scaler can take."""

    scale: float
    unskipped: int

    def __post_init__(self) -> None:
        as_loss_scale(self.scale)

    @classmethod
    def read(cls, stored: Any, key: str) -> "Saved":
        """From what `Scaler.save` returns, or from one of apex's own scalers."""
        fields = stored if isinstance(stored, Mapping) else getattr(stored, "__dict__", {})
        scale = fields.get("loss_scale", fields.get("_loss_scale", fields.get("cur_scale")))
        unskipped = fields.get("unskipped", fields.get("_unskipped", 0))
        try:
            if isinstance(unskipped, numbers.Integral) and int(unskipped) >= 0:
                return cls(float(scale), int(unskipped))
        except (TypeError, ValueError):
            pass
        raise ValueError(
            f'"{key}" in the checkpoint is damaged: its loss scale is {scale!r}, and its count of '
            f"clean steps {unskipped!r}. Nothing was loaded; load an earlier checkpoint"
        )


class PickledScaler:
    """Takes the attributes of a scaler that apex has pickled."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError(_missing.message("apex.fp16_utils.LossScaler"))
