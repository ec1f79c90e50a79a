"""Tells when torch's call of a module would do nothing but run its `forward`."""

import operator
from collections.abc import Callable
from typing import Any

from torch import nn

from mezzo._compile import marks

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in _HOOKS)

_hooks_in = operator.itemgetter(*_HOOKS)
_global_hooks_in = operator.itemgetter(*_GLOBAL_HOOKS)
_GLOBALS = vars(nn.modules.module)


def _reads_only_known_hooks(call: Callable[..., Any]) -> bool:
    """A later torch may have another kind of hook, and a library may have replaced the call."""
    names = getattr(getattr(call, "__code__", None), "co_names", ())
    return {name for name in names if name.endswith("_hooks")} == {*_HOOKS, *_GLOBAL_HOOKS}


_KNOWN_CALL = nn.Module._call_impl if _reads_only_known_hooks(nn.Module._call_impl) else None


@marks.starts_no_graph
def only_runs(module: nn.Module, forward: object) -> bool:
    attributes = module.__dict__
    return (
        type(module)._call_impl is _KNOWN_CALL
        and attributes.get("forward") is forward
        and not any(_hooks_in(attributes))
        and not any(_global_hooks_in(_GLOBALS))
    )
