"""Automatic mixed precision that checks itself."""

import importlib
from typing import TYPE_CHECKING

from mezzo import _pickles
from mezzo import pickling as pickling  # cloudpickle looks only among the imported modules.
from mezzo._config.loss_scale import LossScale
from mezzo._config.policy import Policy

if TYPE_CHECKING:
    from mezzo import allocator as allocator
    from mezzo import amp as amp
    from mezzo import apex as apex
    from mezzo import hf as hf
    from mezzo import lightning as lightning
    from mezzo import onnx as onnx
    from mezzo._diagnose import diagnose
    from mezzo._export import export
    from mezzo._masters.weights import fp32_state_dict
    from mezzo._regions import autocast, fp32
    from mezzo._train.initialize import initialize
    from mezzo._train.loop import grad, master_params, scale_loss, stats
    from mezzo._train.model_init import model_init
    from mezzo._train.restore import restore

__all__ = [
    "LossScale",
    "Policy",
    "autocast",
    "diagnose",
    "export",
    "fp32",
    "fp32_state_dict",
    "grad",
    "initialize",
    "master_params",
    "model_init",
    "restore",
    "scale_loss",
    "stats",
]

_SUBMODULES = ("allocator", "amp", "apex", "hf", "lightning", "onnx")

# These need torch, which is imported when one of them is first asked for.
_MODULE_OF = {
    "autocast": "_regions",
    "diagnose": "_diagnose",
    "export": "_export",
    "fp32": "_regions",
    "fp32_state_dict": "_masters.weights",
    "grad": "_train.loop",
    "initialize": "_train.initialize",
    "master_params": "_train.loop",
    "model_init": "_train.model_init",
    "restore": "_train.restore",
    "scale_loss": "_train.loop",
    "stats": "_train.loop",
}

_pickles.add_released_modules()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"mezzo.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'mezzo' has no attribute {name!r}")
        importlib.import_module("mezzo._extension")  # Explains a torch that is missing or unfit.
        globals()[name] = getattr(importlib.import_module(f"mezzo.{_MODULE_OF[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})
