"""Makes a call fail at a chosen point: a line of mezzo's Python code, or an allocation."""

import contextlib
import ctypes
import functools
import sys
from pathlib import Path

import torch

import mezzo
from toys import REPOSITORY

PACKAGE = str(Path(mezzo.__file__).parent)


def interrupt(call, number):
    """Presses Ctrl-C at that line of those which `call` runs, or as one of them calls another's.

    Returns whether the call had that many.
    """
    left = number

    def count(frame, event, argument):
        nonlocal left
        is_ours = frame.f_code.co_filename.startswith(PACKAGE)
        if is_ours or (frame.f_back and frame.f_back.f_code.co_filename.startswith(PACKAGE)):
            left -= event in {"call", "line"}
            if left == 0:
                left = -1
                raise KeyboardInterrupt
        return count if is_ours else None

    grad_mode, unraisable = torch.is_grad_enabled(), sys.unraisablehook
    sys.unraisablehook = lambda _: None  # Python drops an exception in a finalizer.
    sys.settrace(count)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            call()
    finally:
        sys.settrace(None)
        sys.unraisablehook = unraisable
        torch.set_grad_enabled(grad_mode)  # torch's own context managers are open to Ctrl-C too.
    return left < 0


@functools.cache
def _allocator():
    library = ctypes.CDLL(REPOSITORY / "build/release/tests/simulator/libfailing_allocator.so")
    library.fail_allocation.argtypes = [ctypes.c_int64]
    library.stop_failing.restype = ctypes.c_bool
    return library


def starve(call, number):
    """Fails that allocation of those which `call` makes. Returns whether it had that many."""
    with mezzo.autocast("bf16"):  # The first region installs an allocator of its own.
        pass
    _allocator().fail_allocation(number)
    try:
        call()
    except Exception as error:
        causes = [error, error.__cause__, error.__context__]
        if not any("simulated: out of memory" in str(cause) for cause in causes):
            raise
    finally:
        has_failed = _allocator().stop_failing()
    return has_failed
