"""Gives this package's modules the names that apex's had."""

import sys
from importlib.machinery import ModuleSpec

import torch

from mezzo import apex
from mezzo.apex import (
    _missing,
    _scaler,
    amp,
    fp16_utils,
    multi_tensor_apply,
    normalization,
    optimizers,
    parallel,
)

# Scripts also import from the files inside apex's packages.
_FILES = {
    amp: ("amp", "frontend", "handle", "_amp_state"),
    fp16_utils: ("fp16_optimizer", "fp16util"),
    multi_tensor_apply: (),
    normalization: ("fused_layer_norm",),
    optimizers: ("fused_adam", "fused_sgd"),
    parallel: ("distributed",),
}

# The classes that apex's FP16_Optimizer pickled into its checkpoints.
_PICKLED = (
    "apex.amp.scaler.LossScaler",
    "apex.fp16_utils.loss_scaler.LossScaler",
    "apex.fp16_utils.loss_scaler.DynamicLossScaler",
)


class _Refuser:
    """Is asked only for modules that have no alias."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith("apex."):
            raise ModuleNotFoundError(_missing.message(name), name=name)
        return None


def register() -> None:
    sys.modules["apex"] = apex
    for module, files in _FILES.items():
        package = module.__name__.removeprefix("mezzo.")
        module.__path__ = []
        sys.modules[package] = module
        for file in files:
            sys.modules[f"{package}.{file}"] = module
            vars(module).setdefault(file, module)
    for path in _PICKLED:
        home, _, name = path.rpartition(".")
        module = sys.modules.setdefault(home, type(sys)(home))
        setattr(module, name, _scaler.PickledScaler)
    torch.serialization.add_safe_globals([(_scaler.PickledScaler, path) for path in _PICKLED])
    if _Refuser not in sys.meta_path:
        sys.meta_path.insert(0, _Refuser)
