"""Regions: `autocast` and `fp32`."""

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Self, TypeAlias, TypeVar, cast

import torch

from mezzo import _compile
from mezzo._casting import activation_checkpoint, distributions, higher_order_ops, numbers
from mezzo._casting.scopes import ScopeTracker
from mezzo._compat import marks
from mezzo._config.dtypes import DtypeLike, parse_16_bit_dtype
from mezzo._config.policy import Policy, PolicyLike, as_policy
from mezzo._core import Dtype
from mezzo._extension import native
from mezzo._fused import causal_loss, linear_loss
from mezzo._pickles import public_in

F = TypeVar("F", bound=Callable[..., Any])
_Diversion: TypeAlias = Callable[[Dtype, Policy | None], contextlib.AbstractContextManager[None]]

_checked_policies: weakref.WeakSet[Policy] = weakref.WeakSet()


class _Thread(threading.local):
    # While a model is traced for export, this is entered in place of `autocast` and `fp32`.
    diversion: _Diversion | None = None


thread = _Thread()


@marks.constant
def _install_patches() -> bool:
    """As a constant, it also runs if the first region is made while Dynamo traces."""
    activation_checkpoint.install()
    higher_order_ops.install()
    distributions.install()
    linear_loss.install()
    causal_loss.install()
    numbers.install()
    _compile.install()
    return True


def prepare_for(policy: Policy) -> None:
    """What has to happen before `policy` is first used."""
    _install_patches()
    if policy not in _checked_policies:
        _checked_policies.add(policy)
        for finding in native.find_dead_entries(policy._native):
            warnings.warn(finding, stacklevel=3)


class ReentrantContext(contextlib.ContextDecorator):
    """A context manager and decorator that can be entered again, nested, and on any thread."""

    def __init__(self) -> None:
        self._exits: dict[int, list[contextlib.ExitStack]] = {}

    def _enter(self, exits: contextlib.ExitStack) -> None:
        raise NotImplementedError

    @marks.starts_no_graph
    def __enter__(self) -> Self:
        with contextlib.ExitStack() as exits:
            self._enter(exits)
            self._exits.setdefault(threading.get_ident(), []).append(exits.pop_all())
        return self

    @marks.starts_no_graph
    def __exit__(self, *exception: object) -> None:
        entries = self._exits[threading.get_ident()]
        exits = entries.pop()
        if not entries:
            del self._exits[threading.get_ident()]
        exits.close()


class _CastingRegion(ReentrantContext, marks.Enterable):
    """One that a compiled graph can enter too. See Note [Regions under torch.compile]."""

    _dtype: str  # By name, which Dynamo can hold as a constant.
    _policy: Policy | None

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        _install_patches()

    @marks.passes_through
    def __call__(self, function: F) -> F:
        @functools.wraps(function)
        @marks.passes_through
        def in_region(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(F, in_region)

    @marks.starts_no_graph
    def __enter__(self) -> Self:
        if not _in_graph():
            return super().__enter__()
        marks.enter_region(self._dtype, self._policy)
        return self

    @marks.starts_no_graph
    def __exit__(self, *exception: object) -> None:
        if _in_graph():
            marks.leave()
        else:
            super().__exit__(*exception)


def _in_graph() -> bool:
    return torch.compiler.is_dynamo_compiling() and not marks.is_exporting()


@marks.constant
def _name_of(dtype: DtypeLike) -> str:
    return parse_16_bit_dtype(dtype).name


@public_in("mezzo")
class autocast(_CastingRegion):  # noqa: N801
    """A region in which each op on this thread is cast to 16 bits or to fp32, as a policy says.

    It is a context manager and a decorator, and changes no weight.

    Args:
        dtype: "bf16" or "fp16", or the `torch.dtype`.
        policy: A `Policy`, or the path of a policy file. Its scope rules see paths from the
            outermost module that is called in the region.

    Example:
        with mezzo.autocast("bf16"):
            logits = model(batch)
    """

    _policy: Policy

    @marks.starts_no_graph
    def __init__(self, dtype: DtypeLike, policy: PolicyLike = None) -> None:
        super().__init__()
        self._dtype = _name_of(dtype)
        self._policy = as_policy(policy)
        if _in_graph():
            _install_patches()
        else:
            prepare_for(self._policy)

    def _enter(self, exits: contextlib.ExitStack) -> None:
        dtype = getattr(Dtype, self._dtype)
        if thread.diversion is not None:
            exits.enter_context(thread.diversion(dtype, self._policy))
            return
        exits.callback(native.enter_region(dtype, self._policy._native).restore)
        if self._policy._native.has_scopes:
            exits.enter_context(ScopeTracker.inherited_or_new().tracking())


@public_in("mezzo")
class fp32(_CastingRegion):  # noqa: N801
    """A region in which ops on this thread compute in fp32, also those of initialized models.

    It is a context manager and a decorator.

    Example:
        with mezzo.fp32():
            angles = positions @ frequencies
    """

    @marks.starts_no_graph
    def __init__(self) -> None:
        super().__init__()
        self._dtype, self._policy = "fp32", None
        _install_patches()

    def _enter(self, exits: contextlib.ExitStack) -> None:
        if thread.diversion is not None:
            exits.enter_context(thread.diversion(Dtype.fp32, None))
            return
        exits.callback(native.enter_fp32().restore)
