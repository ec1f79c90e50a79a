"""The loss scaler's settings."""

import dataclasses
import numbers
from typing import TypeAlias

from mezzo import _core

LossScaleLike: TypeAlias = "LossScale | float | str | None"

_DEFAULTS = _core.LossScale()


@dataclasses.dataclass(frozen=True)
class LossScale:
    """A dynamic loss scale.

    It starts at `init_scale`, is multiplied by `growth_factor` after `growth_interval` clean steps
    in a row and by `backoff_factor` after an overflow, and stays between `min_scale` and
    `max_scale`. `patience` skipped steps in a row at `min_scale` are an error.
    """

    init_scale: float = _DEFAULTS.init_scale
    _: dataclasses.KW_ONLY
    growth_factor: float = _DEFAULTS.growth_factor
    backoff_factor: float = _DEFAULTS.backoff_factor
    growth_interval: int = _DEFAULTS.growth_interval
    min_scale: float = _DEFAULTS.min_scale
    max_scale: float = _DEFAULTS.max_scale
    patience: int = _DEFAULTS.patience

    def __post_init__(self) -> None:
        native_loss_scale(self).validate()


def native_loss_scale(settings: LossScale) -> _core.LossScale:
    native = _core.LossScale()
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if not isinstance(value, numbers.Integral if field.type is int else numbers.Real):
            kind = "a whole number" if field.type is int else "a number"
            raise TypeError(f"{field.name} must be {kind}, but got {value!r}")
        setattr(native, field.name, value)
    return native


def as_loss_scale(loss_scale: LossScaleLike) -> LossScale | None:
    if loss_scale is None or isinstance(loss_scale, LossScale):
        return loss_scale
    if isinstance(loss_scale, str) and loss_scale.lower() == "dynamic":
        return LossScale()
    try:
        scale = float(loss_scale)
    except (TypeError, ValueError):
        scale = None
    if scale is None or isinstance(loss_scale, bool):
        raise ValueError(
            f'loss_scale must be a number, "dynamic" or a mezzo.LossScale, but got {loss_scale!r}'
        )
    return LossScale(scale, min_scale=scale, max_scale=scale)
