"""Regions: `autocast` and `fp32`."""

import contextlib
import threading
import warnings
import weakref
from typing import Self

from mezzo._checkpointing import carry_regions_into_checkpoints
from mezzo._dtypes import DtypeLike, parse_16_bit_dtype
from mezzo._extension import native
from mezzo._policy import Policy, PolicyLike, as_policy
from mezzo._scopes import ScopeTracker

_checked_policies: weakref.WeakSet[Policy] = weakref.WeakSet()


def prepare_for(policy: Policy) -> None:
    """What has to happen before `policy` is first used."""
    carry_regions_into_checkpoints()
    if policy not in _checked_policies:
        _checked_policies.add(policy)
        for finding in native.find_dead_entries(policy._native):
            warnings.warn(finding, stacklevel=3)


class Region(contextlib.ContextDecorator):
    """A context manager and decorator that can be entered again, nested, and on any thread."""

    def __init__(self) -> None:
        self._exits: dict[int, list[contextlib.ExitStack]] = {}

    def _enter(self, exits: contextlib.ExitStack) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as exits:
            self._enter(exits)
            self._exits.setdefault(threading.get_ident(), []).append(exits.pop_all())
        return self

    def __exit__(self, *exception: object) -> None:
        entries = self._exits[threading.get_ident()]
        exits = entries.pop()
        if not entries:
            del self._exits[threading.get_ident()]
        exits.close()


class autocast(Region):  # noqa: N801
    """A region in which ops on this thread are cast to `dtype` or fp32, as `policy` says.

    Scope rules see paths from the outermost module that is called in the region.
    """

    def __init__(self, dtype: DtypeLike, policy: PolicyLike = None) -> None:
        super().__init__()
        self._dtype = parse_16_bit_dtype(dtype)
        self._policy = as_policy(policy)
        prepare_for(self._policy)

    def _enter(self, exits: contextlib.ExitStack) -> None:
        exits.callback(native.enter_region(self._dtype, self._policy._native).restore)
        if self._policy._native.has_scopes:
            exits.enter_context(ScopeTracker.inherited_or_new().tracking())


class fp32(Region):  # noqa: N801
    """A region in which ops on this thread compute in fp32, also those of initialized models."""

    def __init__(self) -> None:
        super().__init__()
        carry_regions_into_checkpoints()

    def _enter(self, exits: contextlib.ExitStack) -> None:
        exits.callback(native.enter_fp32().restore)
