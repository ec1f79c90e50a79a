"""The parts of mezzo that pickled models and trainers name. Programs have no need to use them."""

import importlib

__all__: list[str] = []

# A name stays here for good. Some need torch, which is imported when one is first asked for.
_MODULE_OF = {
    "Finding": "_diagnose.symptoms",
    "ModelState": "_modules.state",
    "ModuleState": "_modules.state",
    "Parameter": "_torch",
    "Recipe": "_trainers.recipe",
    "Settings": "_config.settings",
    "Stats": "_train.loop",
    "accept_inputs": "apex._models",
    "before_load": "_modules.state",
    "call_module": "_torch",
    "count_pass": "_parallel.ddp",
    "keep_adapters": "_trainers.pretrained",
    "save_in_fp32": "_trainers.pretrained",
    "store_masters": "apex._models",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'mezzo.pickling' has no attribute {name!r}")
    importlib.import_module("mezzo._extension")  # Explains a torch that is missing or unfit.
    return getattr(importlib.import_module(f"mezzo.{_MODULE_OF[name]}"), name)
