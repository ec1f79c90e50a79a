"""A model's weights and their masters: finding, saving and loading them."""

import weakref
from typing import Any

import torch
from torch import nn

from mezzo._extension import native

# An index only. Each entry is kept alive by its module and its optimizers, and keeps its tensor.
_by_tensor: weakref.WeakValueDictionary[int, native.Parameter] = weakref.WeakValueDictionary()


def register(parameter: native.Parameter) -> native.Parameter:
    return _by_tensor.setdefault(parameter.weight._cdata, parameter)


def parameter_of(weight: torch.Tensor, exact: bool) -> native.Parameter:
    """The one record of `weight`, however many modules and optimizers share it."""
    return _by_tensor.get(weight._cdata) or register(native.Parameter(weight, exact))


def own_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module._parameters.items() if weight is not None}


def fp32_state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy of `model.state_dict()` with each weight as its exact fp32 master.

    Tied weights are one tensor, and buffers keep their type. `model.load_state_dict` takes it
    back without loss.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fp32_state_dict takes a torch.nn.Module, but got {type(model).__name__}")
    state = model.state_dict(keep_vars=True)
    copies: dict[int, torch.Tensor] = {}
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    for key, tensor in tensors.items():
        if id(tensor) not in copies:
            copies[id(tensor)] = _fp32_copy(tensor)
        state[key] = copies[id(tensor)]
    return state


def _fp32_copy(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, nn.Parameter) and tensor.dtype in {torch.float16, torch.bfloat16}:
        return parameter_of(tensor, exact=False).value()
    return tensor.detach().clone()


def require_same_shapes(model: nn.Module, state: dict[str, Any]) -> None:
    """torch itself finds a mismatch only after it has loaded all the other weights."""
    for name, weight in model.named_parameters(remove_duplicate=False):
        stored = state.get(name)
        if not isinstance(stored, torch.Tensor) or stored.shape == weight.shape:
            continue
        if weight.dim() > 0 or stored.numel() != 1:
            raise RuntimeError(
                f"size mismatch for {name}: the checkpoint has shape {tuple(stored.shape)}, but "
                f"the model has {tuple(weight.shape)}. Nothing was loaded; load it into the model "
                f"that it was saved from, or drop this entry and pass strict=False"
            )


def load_weights(
    module: nn.Module, state: dict[str, Any], prefix: str, *, exact: bool, assign: bool
) -> dict[str, native.Parameter]:
    """Loads the module's own 16-bit weights with their masters, ahead of torch.

    Each one's entry in `state` is replaced by the weight, so that torch finds nothing to round.
    """
    loaded = {}
    for name, weight in own_weights(module).items():
        stored = state.get(prefix + name)
        narrow = weight.dtype in {torch.float16, torch.bfloat16}
        if not isinstance(stored, torch.Tensor) or not stored.is_floating_point():
            continue
        if stored.shape != weight.shape or stored.is_meta or not (narrow or assign):
            continue
        if assign and (stored.dtype == weight.dtype or not weight.is_floating_point()):
            continue
        target = weight
        if assign:
            target = nn.Parameter(
                torch.empty_like(stored, dtype=weight.dtype), weight.requires_grad
            )
        if not target.is_meta:
            loaded[name] = parameter_of(target, exact)
            loaded[name].load(stored)
            state[prefix + name] = target
    return loaded
