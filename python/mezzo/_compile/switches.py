"""The nodes by which a graph enters and leaves regions.

Their arguments are plain text, so they are part of any key that is made from the graph.
"""

import functools

from mezzo import _core
from mezzo._extension import native

_parsed = functools.lru_cache(maxsize=32)(_core.Policy)


def to_model(dtype: str, policy: str, scope: str) -> native.ThreadState:
    return native.enter_model(getattr(_core.Dtype, dtype), _parsed(policy), scope, 0)


def to_autocast(dtype: str, policy: str, scope: str) -> native.ThreadState:
    outer = native.enter_region(getattr(_core.Dtype, dtype), _parsed(policy))
    native.enter_scope(scope)
    return outer


def to_fp32() -> native.ThreadState:
    return native.enter_fp32()


def to_following() -> native.ThreadState:
    return native.enter_following()


def to_scope(scope: str) -> native.ThreadState:
    return native.enter_scope(scope)


def back_to(outer: native.ThreadState) -> None:
    outer.restore()


ALL = (to_model, to_autocast, to_fp32, to_following, to_scope, back_to)
