"""The conventions of transformers' and PEFT's models. Neither package is imported."""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from mezzo._compat import patching, table
from mezzo._config.policy import Policy, with_rules
from mezzo._extension import NARROW
from mezzo._masters.weights import own_weights, parameter_of
from mezzo._parallel.fsdp import gathered_weights
from mezzo._pickles import public_in


def is_offloaded(model: nn.Module) -> bool:
    hooked = any("_hf_hook" in vars(module) for module in model.modules())
    return hooked and any(weight.is_meta for weight in model.parameters())


def has_adapters(model: nn.Module) -> bool:
    return any("peft_config" in vars(module) for module in model.modules())


def with_fp32_modules(policy: Policy, model: nn.Module, dtype: str) -> Policy:
    """`policy` and a rule for what the models inside `model` ask to keep in fp32."""
    names = sorted({name for module in model.modules() for name in _fp32_names(module, dtype)})
    if not names:
        return policy
    scopes = [*names, *(f"*.{name}" for name in names)]
    return with_rules(policy, [{"scope": scopes, "class": "fp32"}], before_scoped=True)


def _fp32_names(module: nn.Module, dtype: str) -> Iterator[str]:
    """The parts of its weights' paths that match, which stay the same when it is wrapped.

    As in `from_pretrained`, a pattern may match anywhere, and only the strict ones hold for bf16.
    """
    keys = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == "fp16")]
    # Statically, since PEFT's wrappers would answer for the model inside them.
    patterns = [p for key in keys for p in inspect.getattr_static(module, key, None) or ()]
    if not patterns:
        return
    for path, _ in module.named_parameters(remove_duplicate=False):
        for pattern in patterns:
            if found := re.search(rf"[^.]*(?:{pattern.replace('*', '.*')})[^.]*", path):
                yield found[0]


@contextlib.contextmanager
def in_fp32(model: nn.Module) -> Iterator[None]:
    """While the model is saved, fp32 copies of the masters take the places of its 16-bit weights.

    A state dict would not do: `save_pretrained` writes the weights' type into the config, and
    `from_pretrained` rounds to that. The frozen base under adapters is large, and stays as it is.
    """
    keeps_base = has_adapters(model)
    gathered = gathered_weights(model)  # Saving puts their fp32 shards back.
    places = [
        (module, name, weight)
        for module in model.modules()
        for name, weight in own_weights(module).items()
        if weight.dtype in NARROW and type(weight) is nn.Parameter and not weight.is_meta
        if weight not in gathered
    ]
    copies = {}
    for weight in {weight for _, _, weight in places}:
        parameter = parameter_of(weight, exact=False)
        if not keeps_base or weight.requires_grad or parameter.master_storage() is not None:
            copies[weight] = nn.Parameter(parameter.value().cpu(), weight.requires_grad)
    try:
        for module, name, weight in places:
            module._parameters[name] = copies.get(weight, weight)
        yield
    finally:
        for module, name, weight in places:
            module._parameters[name] = weight


def guard_masters(model: nn.Module) -> None:
    """Replaces the methods that would lose them. A pickled model names the replacements."""
    if not any(weight.dtype in NARROW for weight in model.parameters()):
        return
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and "save_pretrained" not in vars(module):
            saving = functools.partial(save_in_fp32, module)
            patching.patch_object(table.PRETRAINED, module, {"save_pretrained": saving})
        if hasattr(type(module), "_cast_adapter_dtype"):
            patching.patch_object(table.PEFT, module, {"_cast_adapter_dtype": keep_adapters})


@public_in("mezzo.pickling")
def save_in_fp32(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with in_fp32(model):
        return type(model).save_pretrained(model, *args, **kwargs)


@public_in("mezzo.pickling")
def keep_adapters(*args: object, **kwargs: object) -> None:
    """After loading, PEFT would replace 16-bit adapters by fp32 ones that no optimizer holds."""
