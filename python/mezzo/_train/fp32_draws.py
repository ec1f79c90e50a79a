"""Initializes 16-bit tensors as if they were fp32, one at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from mezzo._extension import NARROW

_DRAWS = frozenset(
    {torch.Tensor.uniform_, torch.Tensor.normal_}
    | {nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_, nn.init.constant_}
)
# What may follow a draw, as in `uniform_(-1, 1).erfinv_()`.
_REFINEMENTS = frozenset(
    getattr(torch.Tensor, f"{name}_")
    for name in ("erfinv", "log", "exp", "mul", "div", "add", "sub", "clamp", "fmod")
)


@dataclasses.dataclass
class _History:
    """How a tensor got its values, from which they can be made again."""

    random_state: torch.Tensor
    calls: list[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]]


class Fp32Draws(TorchFunctionMode):
    """Runs each initializer in fp32 and rounds its result.

    A uniform draw in bf16 has only 256 values and a bias, and QR has no 16-bit kernel. This way a
    seed also gives the same weights as in fp32, rounded.
    """

    def __init__(self, *, keep_histories: bool) -> None:
        super().__init__()
        self._keep_histories = keep_histories
        self._histories: dict[tuple[int, torch.Size], _History] = {}
        self._drawn: torch.Tensor | None = None  # The last draw, while it is being refined.

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        target = args[0] if args else kwargs.get("tensor")
        if not isinstance(target, torch.Tensor) or target.dtype not in NARROW or target.is_meta:
            self._drawn = None
            return func(*args, **kwargs)
        if func is torch.linalg.qr:
            return func(target.float(), *args[1:], **kwargs)
        if func in _DRAWS:
            self._start(target)
        elif func not in _REFINEMENTS or not self._is_drawn(target):
            return func(*args, **kwargs)
        kwargs.pop("tensor", None)
        self._note(target, func, args[1:], kwargs)
        with torch.no_grad():
            return target.copy_(func(self._drawn, *args[1:], **kwargs))

    def _start(self, target: torch.Tensor) -> None:
        self._drawn = None  # Freed first.
        self._drawn = torch.empty_like(target, dtype=torch.float32)
        if self._keep_histories and target.is_cpu:
            self._histories[_key(target)] = _History(torch.get_rng_state(), [])

    def _is_drawn(self, target: torch.Tensor) -> bool:
        drawn = self._drawn
        return (
            drawn is not None and drawn.device == target.device and drawn.to(target).equal(target)
        )

    def _note(self, target: torch.Tensor, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if any(isinstance(x, torch.Tensor | torch.Generator) for x in (*args, *kwargs.values())):
            self._histories.pop(_key(target), None)  # These will have changed by then.
        elif (history := self._histories.get(_key(target))) is not None:
            history.calls.append((func, args, kwargs))

    def cast(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """`values.to(dtype)`, but in fp32 with the digits that were drawn and rounded off."""
        if dtype != torch.float32 or values.dtype not in NARROW:
            return values.to(dtype)
        history, wide = self._histories.pop(_key(values), None), values.float()
        if history is None:
            return wide
        again = torch.empty_like(wide)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(history.random_state)
            for func, args, kwargs in history.calls:
                func(again, *args, **kwargs)
        return torch.where(again.to(values.dtype) == values, again, wide)


def _key(tensor: torch.Tensor) -> tuple[int, torch.Size]:
    return tensor.data_ptr(), tensor.shape
