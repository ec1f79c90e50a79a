"""What the rest of mezzo tells Dynamo. None of it costs an uncompiled call anything."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def _skip_frames(function: Callable[..., Any], *, recursively: bool) -> None:
    with contextlib.suppress(AttributeError):  # Then `table.COMPILE` is refused.
        frames = torch._C._dynamo.eval_frame
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if recursively else default)
        frames.set_code_exec_strategy(function.__code__, strategy)


def passes_through(function: F) -> F:
    """No graph starts in `function`, but one may in what it calls, and one may inline it."""
    if not torch.compiler.is_dynamo_compiling():
        _skip_frames(function, recursively=False)
    return function


def starts_no_graph(function: F) -> F:
    """No graph starts in `function` or in what it calls, but one may inline it."""
    _skip_frames(function, recursively=True)
    return function


def never_inlined(function: F) -> F:
    """A graph ends at each call of `function`."""
    vars(function)["_torchdynamo_disable"] = True
    return function


def breaks_graph(function: F) -> F:
    """`torch.compiler.disable`, without the import of Dynamo and the cost at each call."""
    return never_inlined(starts_no_graph(function))


def constant(function: F) -> F:
    """Dynamo runs `function` while it traces, and keeps the result."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant
@starts_no_graph
def is_exporting() -> bool:
    """Traced by the Dynamo of torch 2.11, torch's own says True under `torch.compile` too."""
    return torch.compiler.is_exporting()


class Enterable:
    """A context manager that a graph can enter, also if it was made outside."""


# For code that Dynamo inlines. It runs the methods of `RegionTracer` with these names instead.


def enter_module(state: object, model: object) -> torch.dtype | None:
    raise NotImplementedError


def enter_region(dtype: str, policy: object) -> None:
    raise NotImplementedError


def leave() -> None:
    raise NotImplementedError
