"""Keeps pickles independent of where the code lies.

A pickle finds a class or a function by its module and its name. New pickles name public modules,
which never move. Those of the first release name private ones, which exist only as aliases here.
"""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# For each private module of that release: where in `mezzo` its names are now.
_RELEASED = {
    "_initialize": "initialize",
    "_loss_scale": "LossScale",
    "_model": "pickling.ModelState pickling.ModuleState pickling.before_load",
    "_model_init": "model_init",
    "_onnx_report": "onnx.Report onnx.ToleranceError",
    "_policy": "Policy",
    "_pretrained": "pickling.keep_adapters pickling.save_in_fp32",
    "_recipe": "pickling.Recipe",
    "_replicas": "pickling.count_pass",
    "_settings": "pickling.Settings",
    "_training": "grad master_params scale_loss stats pickling.Stats",
    "_weights": "fp32_state_dict",
}


def public_in(module: str) -> Callable[[T], T]:
    """Makes pickles, tracebacks and `help` name `module`, which must export the same object."""

    def rename(value: T) -> T:
        value.__module__ = module
        return value

    return rename


def _find_released(module: str, name: str) -> object:
    for path in _RELEASED[module].split():
        if path.rpartition(".")[2] == name:
            return operator.attrgetter(path)(sys.modules["mezzo"])
    raise AttributeError(f"module 'mezzo.{module}' has no attribute {name!r}")


def add_released_modules() -> None:
    """Python imports `mezzo` before it looks for one of its modules, and so finds these."""
    for name in _RELEASED:
        alias = sys.modules[f"mezzo.{name}"] = types.ModuleType(f"mezzo.{name}")
        vars(alias)["__getattr__"] = functools.partial(_find_released, name)
