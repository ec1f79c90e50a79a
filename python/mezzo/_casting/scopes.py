"""Module paths for scope rules."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as hooks

from mezzo._casting.roots import root_of
from mezzo._compat import marks, patching, table
from mezzo._extension import native

# Where the wrappers of `torch.compile` and of activation checkpointing keep their module.
_WRAPPED = frozenset({"_orig_mod", "_checkpoint_wrapped_module"})


def module_paths(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, under the path that it has without torch's wrappers."""
    for path, module in root.named_modules():
        yield ".".join(part for part in path.split(".") if part not in _WRAPPED), module


def join_path(module_path: str, name: str) -> str:
    return f"{module_path}.{name}" if module_path else name


class _Thread(threading.local):
    tracker: "ScopeTracker | None" = None


_thread = _Thread()


class ScopeTracker:
    """Follows the calls of modules that were never initialized, and so do not know their paths."""

    def __init__(
        self, paths: dict[nn.Module, str] | None = None, for_drop_in: bool = False
    ) -> None:
        # Then `mezzo.amp` reports the calls, with no hooks, and paths start at the whole model.
        self.for_drop_in = for_drop_in
        self._paths = paths or {}  # Of the model that is running; empty between models.
        self._outer: list[tuple[native.ThreadState, dict[nn.Module, str]]] = []

    @staticmethod
    def active() -> "ScopeTracker | None":
        return _thread.tracker

    @classmethod
    def snapshot(cls) -> "ScopeTracker | None":
        """A tracker that takes up where this thread's one stands, if there is one."""
        return None if _thread.tracker is None else _thread.tracker._copy()

    def _copy(self) -> "ScopeTracker":
        return ScopeTracker(self._paths, self.for_drop_in)

    @classmethod
    def inherited_or_new(cls) -> "ScopeTracker":
        return cls(_thread.tracker._paths if _thread.tracker else None)

    @property
    def root(self) -> nn.Module | None:
        return next(iter(self._paths), None)

    @marks.starts_no_graph
    def enter(self, module: nn.Module) -> None:
        self._outer.append((native.ThreadState.capture(), self._paths))
        if not self._paths:
            root = root_of(module) if self.for_drop_in else module
            self._paths = {child: path for path, child in module_paths(root)}
        if module in self._paths and not native.current_model():
            native.enter_scope(self._paths[module])

    @marks.starts_no_graph
    def leave(self) -> None:
        if self._outer:
            state, self._paths = self._outer.pop()
            state.restore()

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        """Meanwhile a copy is this thread's tracker."""
        outer, _thread.tracker = _thread.tracker, self._copy()
        try:
            yield
        finally:
            _thread.tracker = outer

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        with self.activated(), contextlib.nullcontext() if self.for_drop_in else _hooks.installed():
            yield


@marks.starts_no_graph
def tracker_of(module: nn.Module, for_drop_in: bool) -> ScopeTracker | None:
    """None for a part of a compiled graph, which has its scopes in it already."""
    tracker = _thread.tracker
    if tracker is None or tracker.for_drop_in != for_drop_in:
        return None
    return None if "torchdynamo_force_dynamic" in vars(module) else tracker


# Where Dynamo inlines these two, it calls the tracker itself.


@marks.starts_no_graph
def _before_module(module: nn.Module, args: object) -> None:
    if not torch.compiler.is_dynamo_compiling() and (tracker := tracker_of(module, False)):
        tracker.enter(module)


@marks.starts_no_graph
def _after_module(module: nn.Module, args: object, output: object) -> None:
    if not torch.compiler.is_dynamo_compiling() and (tracker := tracker_of(module, False)):
        tracker.leave()


class _Hooks:
    """One pair for all trackers, always under the same key, since compiled graphs guard on it."""

    _KEY = -1

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        patching.require(table.SCOPES)
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        registries: tuple[tuple[dict[int, Any], object], ...] = (
            (hooks._global_forward_pre_hooks, _before_module),
            (hooks._global_forward_hooks, _after_module),
            (hooks._global_forward_hooks_always_called, True),
        )
        with self._lock:
            self._users += change
            for registry, value in registries:
                if self._users:
                    registry[self._KEY] = value
                else:
                    registry.pop(self._KEY, None)


_hooks = _Hooks()
