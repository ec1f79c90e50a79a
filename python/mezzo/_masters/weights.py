"""A model's weights and their masters: finding, saving and loading them."""

import functools
import gc
import sys
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from mezzo._extension import NARROW, native
from mezzo._pickles import public_in

public_in("mezzo.pickling")(native.Parameter)

# An index only. Each entry is kept alive by its module and its optimizers, and keeps its tensor.
_by_tensor: weakref.WeakValueDictionary[int, native.Parameter] = weakref.WeakValueDictionary()
# From a weight that `load_state_dict(assign=True)` has replaced to a weak reference to the new one.
_successors = WeakIdKeyDictionary()


def register(parameter: native.Parameter) -> native.Parameter:
    vars(parameter)["kept"] = weight = parameter.weight  # Where the collector can see it.
    parameter.borrow_weight()
    return _by_tensor.setdefault(weight._cdata, parameter)


def parameter_of(weight: torch.Tensor, exact: bool) -> native.Parameter:
    """The one record of `weight`, or of its local part, however many modules share it."""
    weight = local_part(weight)
    return find_parameter(weight) or register(native.Parameter(weight, exact))


def find_parameter(weight: torch.Tensor) -> native.Parameter | None:
    return _by_tensor.get(weight._cdata)


def is_known(weight: torch.Tensor) -> bool:
    return find_parameter(weight) is not None


def set_owner(parameter: native.Parameter, module: nn.Module) -> None:
    vars(parameter)["owner"] = weakref.ref(module)


def owner_of(parameter: native.Parameter) -> nn.Module | None:
    """An initialized module that holds the weight, if one is known."""
    module: nn.Module | None = vars(parameter).get("owner", lambda: None)()
    if module is None or "_mezzo" not in vars(module):
        return None
    return module if parameter.weight in set(own_weights(module).values()) else None


def known_parameters() -> list[native.Parameter]:
    return list(_by_tensor.values())


@functools.cache
def sweep_with_collector() -> None:
    """Frees the masters of copies that are gone. See Note [Masters belong to memory]."""

    def sweep(phase: str, details: dict[str, int]) -> None:
        if phase == "stop" and details["generation"] == 2:
            native.sweep_masters()

    gc.callbacks.append(sweep)


def is_sharded(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(value: Any) -> Any:
    return value._local_tensor if is_sharded(value) else value


def sharded_like(weight: Any, part: torch.Tensor) -> Any:
    """`part` as this process's part of a tensor that is cut as `weight` is, if that is."""
    if not is_sharded(weight):
        return part
    # The public `from_local` would move the state of a weight that FSDP has offloaded to the CPU.
    return type(weight)(part, weight._spec, requires_grad=False)


def own_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Through the base class, because a wrapper may answer with the weights of what it wraps."""
    return dict(nn.Module.named_parameters(module, recurse=False, remove_duplicate=False))


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(nn.Module.named_buffers(module, recurse=False, remove_duplicate=False))


def weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


@public_in("mezzo")
def fp32_state_dict(model: nn.Module) -> dict[str, Any]:
    """Copies `model.state_dict()`, with each 16-bit weight replaced by its exact fp32 master.

    Args:
        model: A model at any level.

    Returns:
        A state dict that plain PyTorch can load, and that `model.load_state_dict` takes back
        without loss. Tied weights are one tensor, and buffers keep their type. Under FSDP2 the
        weights are sharded, as in `model.state_dict()`.

    Example:
        torch.save(mezzo.fp32_state_dict(model), "weights.pt")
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
    if is_sharded(tensor) and tensor.dtype in NARROW:
        return tensor.detach().float()
    if isinstance(tensor, nn.Parameter) and tensor.dtype in NARROW:
        return parameter_of(tensor, exact=False).value()
    return tensor.detach().clone()


def require_fit(model: nn.Module, state: dict[str, Any]) -> None:
    """torch itself finds a mismatch only after it has loaded all the other weights."""
    for name, weight in model.named_parameters(remove_duplicate=False):
        stored = state.get(name)
        if not isinstance(stored, torch.Tensor):
            continue
        if weight.dtype == torch.float16 and stored.is_floating_point():
            native.require_fp16_range(stored, name)
        if stored.shape != weight.shape and (weight.dim() > 0 or stored.numel() != 1):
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
        if not isinstance(stored, torch.Tensor) or stored.shape != weight.shape or stored.is_meta:
            continue
        if not (stored.is_floating_point() and weight.is_floating_point()):
            continue
        if is_sharded(stored) or is_sharded(weight):
            continue
        target = _successor(weight, stored) if assign else weight
        if assign or (target.dtype in NARROW and not target.is_meta):
            loaded[name] = parameter_of(target, exact)
            loaded[name].follow_weight()
            if not (assign and target.is_set_to(stored)):
                loaded[name].load(stored)
            state[prefix + name] = target
    return loaded


def _successor(weight: nn.Parameter, stored: torch.Tensor) -> nn.Parameter:
    """What takes the place of `weight`: the same in each of its places, so that a tie holds."""
    successor: nn.Parameter | None = _successors.get(weight, lambda: None)()
    if successor is None:
        same_type = stored.dtype == weight.dtype
        data = stored.detach() if same_type else torch.empty_like(stored, dtype=weight.dtype)
        successor = nn.Parameter(data, weight.requires_grad)
        _successors[weight] = weakref.ref(successor)
    return successor


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
