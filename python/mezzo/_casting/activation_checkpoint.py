"""Carries the region into activation checkpointing.

For a recomputation, `torch.utils.checkpoint` restores autocast's flags and type, but knows nothing
of a policy or a scope, and offers no hook. So the two places where it takes hold of the user's
function are wrapped, to tie that function to the region in which it first runs.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from mezzo._casting.scopes import ScopeTracker
from mezzo._compat import marks, patching, table
from mezzo._extension import native


def _tied_to_region(function: Callable[..., Any]) -> Callable[..., Any]:
    state = native.ThreadState.capture()
    tracker = ScopeTracker.snapshot()

    @marks.passes_through
    def run(*args: Any, **kwargs: Any) -> Any:
        outer = state.resume()
        try:
            with tracker.tracking() if tracker else contextlib.nullcontext():
                return function(*args, **kwargs)
        finally:
            outer.restore()

    return run


def _reentrant(original: Any, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(context, _tied_to_region(function), *args, **kwargs)


def _non_reentrant(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(_tied_to_region(function), *args, **kwargs)


def _without_fp32(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.autocast` would warn about the type of an fp32 region, which the tie restores."""
    return tuple(
        flags | {"enabled": False} if flags and flags["dtype"] == torch.float32 else flags
        for flags in original(*args, **kwargs)
    )


def install() -> None:
    wrappers: dict[str, patching.Wrapper] = {
        "forward": _reentrant,
        "_checkpoint_without_reentrant_generator": _non_reentrant,
        "_get_autocast_kwargs": _without_fp32,
    }
    patching.install(table.CHECKPOINTING, lambda: wrappers, lambda *_: native.current_region())
