"""Carries the region into activation checkpointing.

For a recomputation, `torch.utils.checkpoint` restores autocast's flags and type, but knows nothing
of a policy or a scope, and offers no hook. So the two places where it takes hold of the user's
function are wrapped, to tie that function to the region in which it first runs.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from mezzo._casting.scopes import ScopeTracker
from mezzo._compat import marks
from mezzo._extension import native

_lock = threading.Lock()
_wrapped = threading.Event()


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


def _tying(original: Callable[..., Any], position: int) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        tied = _tied_to_region(args[position])
        return original(*args[:position], tied, *args[position + 1 :], **kwargs)

    return wrapper


def _without_fp32(original: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.autocast` would warn about the type of an fp32 region, which the tie restores."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return tuple(
            flags | {"enabled": False} if flags and flags["dtype"] == torch.float32 else flags
            for flags in original(*args, **kwargs)
        )

    return wrapper


def carry_regions_into_checkpoints() -> None:
    with _lock:
        if _wrapped.is_set():
            return
        module: Any = torch.utils.checkpoint
        reentrant = module.CheckpointFunction
        reentrant.forward = staticmethod(_tying(reentrant.forward, 1))
        name = "_checkpoint_without_reentrant_generator"
        if hasattr(module, f"{name}_impl"):  # In torch 2.16 the other only passes calls on.
            name += "_impl"
        setattr(module, name, _tying(getattr(module, name), 0))
        module._get_autocast_kwargs = _without_fp32(module._get_autocast_kwargs)
        _wrapped.set()
