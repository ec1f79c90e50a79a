"""The arguments of `initialize`, checked and in one spelling."""

import contextlib
import dataclasses
import numbers

from mezzo._config.dtypes import DtypeLike, parse_16_bit_dtype, parse_dtype
from mezzo._config.loss_scale import LossScale, LossScaleLike, as_loss_scale, native_loss_scale
from mezzo._config.policy import Policy, PolicyLike, as_policy
from mezzo._extension import native
from mezzo._pickles import public_in

LEVELS = ("O0", "O1", "O2", "O3")

MODEL_FIELDS = ("opt_level", "dtype", "policy", "output_dtype")
OPTIMIZER_FIELDS = ("loss_scale", "max_grad_norm", "grad_dtype", "state_dtype")


@public_in("mezzo.pickling")
@dataclasses.dataclass(frozen=True)
class Settings:
    """Part of a pickled model, so a new field needs a default."""

    opt_level: str
    dtype: str
    policy: Policy
    output_dtype: str | None
    loss_scale: LossScale | None
    max_grad_norm: float | None
    grad_dtype: str | None
    state_dtype: str | None = None

    @classmethod
    def parse(
        cls,
        *,
        opt_level: str,
        dtype: DtypeLike,
        policy: PolicyLike,
        output_dtype: "DtypeLike | None",
        loss_scale: LossScaleLike,
        max_grad_norm: float | None,
        grad_dtype: "DtypeLike | None",
        state_dtype: "DtypeLike | None",
    ) -> "Settings":
        if max_grad_norm is not None and not isinstance(max_grad_norm, numbers.Real):
            raise TypeError(f"max_grad_norm must be a number or None, but got {max_grad_norm!r}")
        settings = cls(
            opt_level=_parse_level(opt_level),
            dtype=parse_16_bit_dtype(dtype).name,
            policy=as_policy(policy),
            output_dtype=_optional_dtype(output_dtype, "output_dtype"),
            loss_scale=as_loss_scale(loss_scale),
            max_grad_norm=max_grad_norm,
            grad_dtype=_optional_dtype(grad_dtype, "grad_dtype"),
            state_dtype=None if state_dtype is None else _parse_state_dtype(state_dtype),
        )
        settings.options()
        return settings

    @property
    def exact(self) -> bool:
        """Whether 16-bit weights have masters."""
        return self.opt_level != "O3"

    @property
    def narrows_weights(self) -> bool:
        return self.opt_level in {"O2", "O3"}

    def options(self) -> native.Options:
        return native.Options(
            LEVELS.index(self.opt_level),
            parse_16_bit_dtype(self.dtype),
            self.policy._native,
            None if self.loss_scale is None else native_loss_scale(self.loss_scale),
            self.max_grad_norm,
            None if self.grad_dtype is None else parse_dtype(self.grad_dtype, "grad_dtype"),
            None if self.state_dtype is None else native.StateDtype.__members__[self.state_dtype],
        )

    def require_same(self, earlier: "Settings", fields: tuple[str, ...], subject: str) -> None:
        for field in fields:
            before, now = getattr(earlier, field), getattr(self, field)
            if before == now:
                continue
            values = "another policy" if field == "policy" else f"{field}={before!r}, not {now!r}"
            raise ValueError(
                f"{subject} was already initialized with {values}; pass the same settings again, "
                f"or start from a new model and load mezzo.fp32_state_dict(model) into it"
            )


def _parse_level(level: object) -> str:
    name = str(level).upper()
    if name in LEVELS:
        return name
    hint = " (the letter O, then a digit)" if name.lstrip("0") in {"", "1", "2", "3"} else ""
    raise ValueError(f'unknown opt_level {level!r}; the levels are "O0", "O1", "O2" and "O3"{hint}')


def _parse_state_dtype(dtype: DtypeLike) -> str:
    name = str(dtype).lower().removeprefix("torch.")
    with contextlib.suppress(ValueError):
        name = parse_dtype(dtype, "state_dtype").name
    if name in native.StateDtype.__members__:
        return name
    raise ValueError(f'state_dtype must be "fp32", "bf16", "int8" or None, but got {dtype!r}')


def _optional_dtype(dtype: "DtypeLike | None", argument: str) -> str | None:
    return None if dtype is None else parse_dtype(dtype, argument).name
