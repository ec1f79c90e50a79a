"""Runs the RMS norms and GELUs that transformers spells out as the one op that they are.

A class is known by what it computes. Its `forward` is tried once, on an object that has only the
attributes of such a layer, and compared with the op. So a variant that reads anything else or
computes anything else keeps its own code, whatever its name.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mezzo._compat import marks
from mezzo._extension import NARROW, native, outside_regions

_Op = Callable[[Any, Tensor], Tensor | None]  # None for an input that it does not take.


def _gelu(_: nn.Module, x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _rms_norm(epsilon: str, module: Any, x: Tensor) -> Tensor | None:
    weight = module.weight
    if weight.dtype != x.dtype or weight.shape != x.shape[-1:] or not native.is_plain(weight):
        return None
    return F.rms_norm(x, weight.shape, weight, getattr(module, epsilon))


def _rms_norm_around_one(epsilon: str, module: Any, x: Tensor) -> Tensor | None:
    """As in Gemma."""
    weight = module.weight
    if weight.shape != x.shape[-1:] or not native.is_plain(weight):
        return None
    return F.rms_norm(x, weight.shape, weight.float() + 1, getattr(module, epsilon))


def _candidates(name: str) -> list[tuple[_Op, dict[str, float]]]:
    """Each with the attributes that it reads beside `weight`."""
    if "GELU" in name:
        return [(_gelu, {})]
    norms = (_rms_norm, _rms_norm_around_one) if name.endswith("Norm") else ()
    return [
        (functools.partial(norm, epsilon), {epsilon: 0.5})
        for norm in norms
        for epsilon in ("variance_epsilon", "eps")
    ]


def _agrees(kind: Any, op: _Op, attributes: dict[str, float]) -> bool:
    numbers = (torch.arange(120.0, dtype=torch.float32, device="cpu") * 2.1).sin() * 4 + 1
    module = object.__new__(kind)
    vars(module).update(attributes, weight=numbers[:5])
    try:
        for shape in ((24, 5), (4, 6, 5), (2, 3, 4, 5)):
            x = numbers.view(shape)
            torch.testing.assert_close(kind.forward(module, x), op(module, x), rtol=1e-5, atol=1e-5)
        vars(module).update(weight=numbers[:5].bfloat16())
        return bool(kind.forward(module, x.bfloat16()).dtype == torch.bfloat16)
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False


@dataclasses.dataclass(frozen=True)
class _StandIn:
    forward: Callable[..., Any]
    op: _Op

    @marks.passes_through
    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        forward = type(module).forward  # Someone may have replaced it since it was tried.
        result = self._run(module, *args) if forward is self.forward and not kwargs else None
        return forward(module, *args, **kwargs) if result is None else result

    @marks.starts_no_graph
    def _run(self, module: nn.Module, x: object = None, *rest: object) -> Tensor | None:
        if rest or not isinstance(x, Tensor) or x.dtype not in NARROW:
            return None
        return self.op(module, x) if native.runs_in_16_bits() and native.is_plain(x) else None


@functools.cache
def _find(kind: Any) -> _StandIn | None:
    for op, reads in _candidates(kind.__name__):
        if outside_regions(_agrees, kind, op, reads):
            return _StandIn(kind.forward, op)
    return None


def stand_in_for(kind: type[nn.Module]) -> Callable[..., Any] | None:
    """What to call in place of the class's `forward`. Others' code is never run on trial."""

    def is_theirs(code: object) -> bool:
        return getattr(code, "__module__", "").startswith("transformers.")

    return _find(cast(Any, kind)) if is_theirs(kind) and is_theirs(kind.forward) else None
