"""Runs a function once another library's module is there, without importing that module."""

import importlib.abc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], None]]] = {}

    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if fullname not in self.waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(fullname, *_) for finder in others)), None)
        if spec is None:
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            load(module)
            for callback in self.waiting.pop(module.__name__, ()):
                callback()

        loader.exec_module = exec_module
        return spec


_watcher = _Watcher()


def after_import(module: str, callback: Callable[[], None]) -> None:
    """Importing Dynamo, for one, takes seconds that a program without it should not pay."""
    if module in sys.modules:
        callback()
        return
    _watcher.waiting.setdefault(module, []).append(callback)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
