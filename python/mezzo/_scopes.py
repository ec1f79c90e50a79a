"""Module paths for scope rules."""

import contextlib
import threading
from collections.abc import Iterator

from torch import nn
from torch.nn.modules import module as hooks

from mezzo._extension import native


def module_paths(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, under the path that it has without the wrapper of `torch.compile`."""
    for path, module in root.named_modules():
        yield ".".join(part for part in path.split(".") if part != "_orig_mod"), module


def join_path(module_path: str, name: str) -> str:
    return f"{module_path}.{name}" if module_path else name


class ScopeTracker:
    """Follows the calls of modules that were never initialized, and so do not know their paths."""

    _threads = threading.local()

    def __init__(self, paths: dict[nn.Module, str] | None = None) -> None:
        self._paths = paths or {}  # Of the model that is running; empty between models.

    @classmethod
    def snapshot(cls) -> "ScopeTracker | None":
        """A tracker that takes up where this thread's one stands, if there is one."""
        active = getattr(cls._threads, "tracker", None)
        return None if active is None else cls(active._paths)

    @classmethod
    def inherited_or_new(cls) -> "ScopeTracker":
        return cls.snapshot() or cls()

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        outer_states: list[tuple[native.ThreadState, dict[nn.Module, str]]] = []

        def enter(module: nn.Module, args: object) -> None:
            if getattr(self._threads, "tracker", None) is not self:
                return
            outer_states.append((native.ThreadState.capture(), self._paths))
            self._paths = self._paths or {child: path for path, child in module_paths(module)}
            if module in self._paths and not native.current_model():
                native.enter_scope(self._paths[module])

        def leave(module: nn.Module, args: object, output: object) -> None:
            if getattr(self._threads, "tracker", None) is self and outer_states:
                state, self._paths = outer_states.pop()
                state.restore()

        outer = getattr(self._threads, "tracker", None)
        self._threads.tracker = self
        try:
            with (
                hooks.register_module_forward_pre_hook(enter),
                hooks.register_module_forward_hook(leave, always_call=True),
            ):
                yield
        finally:
            self._threads.tracker = outer
