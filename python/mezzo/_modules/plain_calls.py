"""Tells `native.call_module` what torch's own call of a module looks at.

See Note [Calls that have nothing to do].
"""

import functools
from typing import Any

from torch import nn

from mezzo._extension import native

_HOOKS = {"_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"}
_GLOBAL_HOOKS = {f"_global{name}" for name in _HOOKS}


@functools.cache
def allow_plain_calls() -> None:
    """Unless this torch has another kind of hook, or a library has replaced its call."""
    call: Any = getattr(nn.Module, "_call_impl", None)
    names = getattr(getattr(call, "__code__", None), "co_names", ())
    hooks = {name for name in names if name.endswith("_hooks")}
    if hooks == _HOOKS | _GLOBAL_HOOKS:
        native.know_call(call, hooks & _HOOKS, hooks & _GLOBAL_HOOKS)
