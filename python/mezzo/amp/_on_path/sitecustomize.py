"""Python runs this as it starts. It installs the drop-in once the program imports torch or mezzo.

A program that imports neither pays nothing, and it may be one of another Python altogether.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would slow each start.


def _load(spec: "importlib.machinery.ModuleSpec | None") -> object:
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_waiting = ["torch", "mezzo"]


def _install() -> None:
    """The import of the one brings that of the other."""
    if not _waiting:
        return
    names = list(_waiting)
    _waiting.clear()
    if all(importlib.util.find_spec(name) for name in names):
        importlib.import_module("mezzo.amp").install()
    elif "torch" in sys.modules:
        sys.stderr.write(f"mezzo: {sys.executable} lacks mezzo, and so runs torch's own amp\n")


def _start() -> None:
    # By its path, because the import of mezzo is one of the two that it has to notice.
    path = f"{_HERE}/../../_compat/after_import.py"
    watcher = vars(_load(importlib.util.spec_from_file_location("_mezzo_after_import", path)))
    for name in _waiting:
        watcher["after_import"](name, _install)


if sys.version_info >= (3, 11):  # noqa: UP036
    _start()
# The one that this file hides.
_load(importlib.machinery.PathFinder.find_spec(__name__, [p for p in sys.path if p != _HERE]))
