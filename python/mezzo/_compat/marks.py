"""What the rest of mezzo tells Dynamo. None of it costs an uncompiled call anything."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

F = TypeVar("F", bound=Callable[..., Any])


def passes_through(function: F) -> F:
    """No graph starts in `function`, but one may in what it calls, and one may inline it."""
    if not torch.compiler.is_dynamo_compiling():
        strategy = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT)
        set_code_exec_strategy(function.__code__, strategy)
    return function


def starts_no_graph(function: F) -> F:
    """No graph starts in `function` or in what it calls, but one may inline it."""
    strategy = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    set_code_exec_strategy(function.__code__, strategy)
    return function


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


# For code that Dynamo inlines. It runs the methods of `trace.Trace` that have these names instead.


def enter_module(state: object, model: object) -> torch.dtype | None:
    raise NotImplementedError


def enter_region(dtype: str, policy: object) -> None:
    raise NotImplementedError


def leave() -> None:
    raise NotImplementedError
