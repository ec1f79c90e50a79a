"""Functions that choose their own type, and turning casts off."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mezzo._config.policy import Policy
from mezzo._extension import NARROW
from mezzo._pickles import public_in
from mezzo._regions import autocast, fp32
from mezzo.apex._levels import POLICY

P = ParamSpec("P")
R = TypeVar("R")
_Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

_CASTABLE = (torch.float32, *NARROW)
_ALL_LOW = Policy(rules=[{"class": "low"}])

# Set while apex would have torch's functions patched: at O1, and under `amp.init`.
patched = threading.Event()


class _Thread(threading.local):
    disabled = False


_thread = _Thread()


@public_in("mezzo.apex.amp")
@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    """Ops run in the types that they are given, and a model that is called here runs in fp32.

    Example:
        with amp.disable_casts():
            logits = head(features.float())
    """
    outer, _thread.disabled = _thread.disabled, True
    try:
        with fp32(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        _thread.disabled = outer


def _in_type(
    function: Callable[P, R], choose: Callable[[set[torch.dtype]], torch.dtype | None]
) -> Callable[P, R]:
    # One of torch's own ops has a class in the policy, which the user means to overrule.
    is_op = (getattr(function, "__module__", None) or "torch").partition(".")[0] == "torch"

    @functools.wraps(function, updated=())
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if _thread.disabled or not patched.is_set():
            return function(*args, **kwargs)
        tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
        dtype = choose({tensor.dtype for tensor in tensors}.intersection(_CASTABLE))
        if dtype is None:
            return function(*args, **kwargs)
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: t.to(dtype) if t.dtype in _CASTABLE else t, (args, kwargs)
        )
        with fp32() if dtype == torch.float32 else autocast(dtype, _ALL_LOW if is_op else POLICY):
            return function(*args, **kwargs)

    return wrapper


@public_in("mezzo.apex.amp")
def half_function(fn: Callable[P, R]) -> Callable[P, R]:
    """At O1, `fn` gets its floating arguments in fp16.

    Args:
        fn: The function to wrap.

    Example:
        kernel = amp.half_function(kernel)
    """
    return _in_type(fn, lambda types: torch.float16)


@public_in("mezzo.apex.amp")
def float_function(fn: Callable[P, R]) -> Callable[P, R]:
    """At O1, `fn` gets its floating arguments in fp32, and computes in fp32.

    Args:
        fn: The function to wrap.

    Example:
        kernel = amp.float_function(kernel)
    """
    return _in_type(fn, lambda types: torch.float32)


@public_in("mezzo.apex.amp")
def promote_function(fn: Callable[P, R]) -> Callable[P, R]:
    """At O1, `fn` is a `float_function` whenever its arguments differ in type.

    Args:
        fn: The function to wrap.

    Example:
        kernel = amp.promote_function(kernel)
    """
    return _in_type(fn, lambda types: torch.float32 if len(types) > 1 else None)


def _register(decorator: _Decorator, module: object, name: str) -> None:
    function = getattr(module, name, None)
    if not callable(function):
        raise ValueError(f"{getattr(module, '__name__', module)!r} has no function {name!r}")
    wrapper = decorator(getattr(function, "_mezzo_original", function))
    wrapper.__dict__["_mezzo_original"] = wrapper.__dict__["__wrapped__"]
    setattr(module, name, wrapper)


@public_in("mezzo.apex.amp")
def register_half_function(module: object, name: str) -> None:
    """Replaces `module.name` by its `half_function`.

    Args:
        module: The object that has the function.
        name: The name of the function in it.

    Example:
        amp.register_half_function(my_ops, "kernel")
    """
    _register(half_function, module, name)


@public_in("mezzo.apex.amp")
def register_float_function(module: object, name: str) -> None:
    """Replaces `module.name` by its `float_function`.

    Args:
        module: The object that has the function.
        name: The name of the function in it.

    Example:
        amp.register_float_function(my_ops, "kernel")
    """
    _register(float_function, module, name)


@public_in("mezzo.apex.amp")
def register_promote_function(module: object, name: str) -> None:
    """Replaces `module.name` by its `promote_function`.

    Args:
        module: The object that has the function.
        name: The name of the function in it.

    Example:
        amp.register_promote_function(my_ops, "kernel")
    """
    _register(promote_function, module, name)
