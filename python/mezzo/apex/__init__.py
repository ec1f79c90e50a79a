"""NVIDIA apex's mixed precision interface, on mezzo's engine. docs/migration.md has the details."""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from mezzo.apex import _missing

if TYPE_CHECKING:
    from mezzo.apex import amp, fp16_utils, multi_tensor_apply, normalization, optimizers, parallel

__all__ = [
    "amp",
    "fp16_utils",
    "install",
    "multi_tensor_apply",
    "normalization",
    "optimizers",
    "parallel",
]

# An entry of `sys.path`, unlike one of `sys.modules`, reaches the processes that are spawned.
_ON_PATH = str(Path(__file__).with_name("_on_path"))


def install() -> None:
    """Makes `import apex` give this package, here and in processes from `multiprocessing`.

    Example:
        mezzo.apex.install()
        from apex import amp
    """
    imported = sys.modules.get("apex", sys.modules[__name__])
    if imported is not sys.modules[__name__]:
        raise RuntimeError(
            f"another apex has been imported already ({imported!r}); call mezzo.apex.install() "
            f"before the first `import apex`, or run `python -m mezzo.apex script.py`"
        )
    sys.path[:] = [_ON_PATH, *(entry for entry in sys.path if entry != _ON_PATH)]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Late, because a script may set up its environment before it imports torch.
        if name in __all__:
            return importlib.import_module(f"{__name__}.{name}")
        return _missing.refuser("apex")(name)
