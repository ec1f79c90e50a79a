"""The loss scaler's settings."""

import dataclasses
import numbers
from typing import TypeAlias

from mezzo import _core
from mezzo._pickles import public_in

LossScaleLike: TypeAlias = "LossScale | float | str | None"

_DEFAULTS = _core.LossScale()


@public_in("mezzo")
@dataclasses.dataclass(frozen=True)
class LossScale:
    """The settings of a dynamic loss scale.

    Args:
        init_scale: The first scale.
        growth_factor: Multiplies the scale after `growth_interval` steps without an overflow.
        backoff_factor: Multiplies the scale after a step that has overflowed, which is skipped.
        growth_interval: How many steps in a row must be free of overflows.
        min_scale: The lowest scale.
        max_scale: The highest scale.
        patience: This many skipped steps in a row at `min_scale` are an error.

    Example:
        scale = mezzo.LossScale(1024, growth_interval=500)
        mezzo.initialize(model, optimizer, dtype="fp16", loss_scale=scale)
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
