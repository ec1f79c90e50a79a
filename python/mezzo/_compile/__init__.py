"""Makes torch.compile follow regions.

Note [Regions under torch.compile]
Ops are cast in the dispatcher while AOT autograd traces them, as with `torch.autocast`, so all that
is needed is that the right region is on at that time. There are two ways for it to get there:

- A region *around* a graph is entered by ordinary Python, since Dynamo leaves mezzo's own frames
  alone (`marks`). Each graph is guarded on it, and it is part of the key of the caches on disk.
- A region *inside* a graph is a pair of nodes (`switches`), which `trace` puts there.

`dynamo` ties both into torch. This file and `marks` do not import Dynamo, which takes seconds.
"""

import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_DYNAMO = "torch._dynamo"


class _AfterDynamo(importlib.abc.MetaPathFinder):
    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if fullname != _DYNAMO:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(fullname, *_) for finder in others)), None)
        if spec is None:
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            load(module)
            if module.__name__ == _DYNAMO:  # A loader may serve many modules.
                _extend()

        loader.exec_module = exec_module
        return spec


def _extend() -> None:
    importlib.import_module("mezzo._compile.dynamo").extend()


def extend_dynamo() -> None:
    """Now, or as soon as it is imported."""
    if _DYNAMO in sys.modules:
        _extend()
    else:
        sys.meta_path.insert(0, _AfterDynamo())
