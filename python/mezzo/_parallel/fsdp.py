"""FSDP2. Its fp32 shards are the masters, and the level says in which type they are gathered.

FSDP has one type for a whole group of weights, and mezzo's policy has one for each weight. So a
few methods of each group are replaced. Nothing here imports FSDP.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mezzo._casting.scopes import join_path
from mezzo._compat import patching, table
from mezzo._config.dtypes import parse_16_bit_dtype
from mezzo._config.settings import Settings
from mezzo._extension import NARROW, TORCH_DTYPES, native, outside_regions
from mezzo._masters.weights import (
    is_known,
    is_sharded,
    local_part,
    own_weights,
    parameter_of,
    weights_of,
)
from mezzo._parallel.strategy import Member, Strategy

_ATTRIBUTE = "_mezzo"
_SHARD_FIRST = "call fully_shard first, then make the optimizer, then call initialize"


class Fsdp(Strategy):
    def check_model(self, modules: dict[nn.Module, str], settings: Settings) -> None:
        # After a forward pass alone, the outermost module still holds its gathered weights.
        for group in _groups_of(modules):
            group._to_sharded()
        _require_supported(modules, settings)

    def prepare_model(self, modules: dict[nn.Module, str], settings: Settings) -> None:
        for group, state in _groups_of(modules).items():
            if _ATTRIBUTE not in vars(group):
                # Otherwise FSDP would cast the inputs of each module.
                state._mp_policy = dataclasses.replace(state._mp_policy, param_dtype=None)
                vars(group)[_ATTRIBUTE] = _Types(group, modules, settings)
            vars(group)[_ATTRIBUTE].sums_in_fp32 |= settings.grad_dtype == "fp32"
            group._init_mp_dtypes()

    def check_restoring(self, modules: list[nn.Module]) -> None:
        if any(map(_is_fsdp_module, modules)):
            raise ValueError(
                "mezzo cannot restore a model that is sharded by fully_shard. Its shards are fp32 "
                "already, so load its checkpoint into a new model"
            )

    def check_optimizer(self, optimizer: Optimizer, settings: Settings) -> None:
        _require_in_use(weights_of(optimizer))

    def homes_of(self, modules: Iterable[nn.Module]) -> dict[torch.Tensor, tuple[Any, str]]:
        return {weight: (entry, "sharded_param") for weight, entry in _entries_of(modules).items()}

    def join(self, member: Member) -> None:
        _require_in_use(member.weights)
        self.localize_gradients(member)

    def localize_gradients(self, member: Member) -> None:
        for weight, parameter in member.shards:
            _localize_gradient(weight, parameter)


def is_sharded_model(model: nn.Module) -> bool:
    return any(map(_is_fsdp_module, model.modules()))


def gathered_weights(model: nn.Module) -> dict[torch.Tensor, torch.Tensor]:
    """From each weight that FSDP has put in the place of a shard for a pass, to that shard."""
    entries = _entries_of(model.modules()).items()
    return {e._unsharded_param: shard for shard, e in entries if hasattr(e, "_unsharded_param")}


def _is_fsdp_module(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def _groups_of(modules: Iterable[nn.Module]) -> dict[Any, Any]:
    """Each of FSDP's groups of weights, and the state that holds it."""
    sharded: list[Any] = list(filter(_is_fsdp_module, modules))
    if sharded:
        patching.require(table.FSDP)
    states = (module._get_fsdp_state() for module in sharded)
    return {group: state for state in states for group in _groups_in(state)}


def _groups_in(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return list(filter(None, [state._fsdp_param_group]))  # In torch 2.11 there is at most one.


def _entries_of(modules: Iterable[nn.Module]) -> dict[torch.Tensor, Any]:
    """FSDP's record of each shard."""
    return {e.sharded_param: e for group in _groups_of(modules) for e in group.fsdp_params}


def _require_supported(modules: dict[nn.Module, str], settings: Settings) -> None:
    for state in _groups_of(modules).values():
        if settings.opt_level == "O3":
            raise ValueError(
                'mezzo cannot serve FSDP at O3, since its shards stay in fp32; pass opt_level="O2"'
            )
        if state._mp_policy.param_dtype not in {None, torch.float32, _low_type(settings)}:
            raise ValueError(
                f"mezzo cannot serve fully_shard with param_dtype={state._mp_policy.param_dtype} "
                f"at {settings.opt_level} in {settings.dtype}; leave param_dtype out"
            )
    entries = _entries_of(modules)
    for module, path in modules.items():
        if any(cls.__name__ == "FullyShardedDataParallel" for cls in type(module).__mro__):
            raise ValueError("mezzo cannot serve FullyShardedDataParallel; use fully_shard (FSDP2)")
        for name, weight in own_weights(module).items():
            if is_sharded(weight):
                _require_fit(weight, entries.get(weight), join_path(path, name), settings)


def _require_fit(weight: torch.Tensor, entry: Any, path: str, settings: Settings) -> None:
    if entry is None or entry.is_dtensor:
        raise ValueError(
            f'mezzo cannot serve tensor parallelism: the parameter "{path}" is a DTensor that no '
            f"fully_shard in this model has made; use fully_shard alone, and pass the whole model"
        )
    if weight.dtype in NARROW and weight.requires_grad:
        raise ValueError(
            f'the shards of "{path}" have 16 bits, so they cannot be its masters; keep the model '
            f"in fp32, on the meta device if it is large, and {_SHARD_FIRST}"
        )
    module = entry._module_info.module
    is_new = _ATTRIBUTE not in vars(module)  # Since then, `to_empty` may have given it any values.
    if is_new and _low_type(settings) == torch.float16 and _is_low(module, path, weight, settings):
        native.require_fp16_range(local_part(weight), path)


def _require_in_use(weights: list[torch.Tensor]) -> None:
    """FSDP marks the parameters that it has replaced."""
    _mark_replaced_weights()
    for marks in map(vars, weights):
        if "_fsdp_flattened" in marks:
            raise ValueError("mezzo cannot serve FullyShardedDataParallel; use fully_shard (FSDP2)")
        if "_fsdp_orig_uid" in marks:
            raise ValueError(
                f"the optimizer holds parameters that fully_shard has replaced; {_SHARD_FIRST}"
            )


@functools.cache
def _mark_replaced_weights() -> None:
    """For torch 2.11, which leaves no mark. There the first optimizer has imported FSDP."""
    module: Any = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param")
    if module is None or hasattr(module, "_get_orig_param_uid"):
        return
    patching.install(table.FSDP_MARKS, lambda: {"__init__": _marking}, lambda *_: False)


def _marking(original: Any, entry: Any, param: nn.Parameter, *args: Any, **kwargs: Any) -> None:
    original(entry, param, *args, **kwargs)
    if is_known(param):
        vars(param)["_fsdp_orig_uid"] = id(param)


def _low_type(settings: Settings) -> torch.dtype | None:
    return TORCH_DTYPES[parse_16_bit_dtype(settings.dtype)] if settings.opt_level == "O2" else None


def _is_low(module: nn.Module, path: str, weight: torch.Tensor, settings: Settings) -> bool:
    classes = [cls.__name__ for cls in type(module).__mro__]
    dtype = parse_16_bit_dtype(settings.dtype)
    return dtype == settings.policy._native.weight_type(dtype, classes, path, weight.dim())


def _places(entry: Any, paths: dict[nn.Module, str]) -> Iterator[tuple[nn.Module, str]]:
    info = entry._module_info
    modules, names = (
        [info.module, *info.shared_modules],
        [info.param_name, *info.shared_param_names],
    )
    for module, name in zip(modules, names, strict=True):
        yield module, join_path(paths[module], name)


class _Types:
    """The types in which one group's weights are gathered, and its gradients reduced."""

    def __init__(self, group: Any, paths: dict[nn.Module, str], settings: Settings) -> None:
        self.sums_in_fp32 = False
        self._group = group
        # In torch 2.16 FSDP takes a mix of types, and sums in that of the shards if given no other.
        self._mixes = hasattr(group, "_restore_unsharded_grad_dtypes")
        self._low = _low_type(settings)
        self._narrowed = {
            entry
            for entry in group.fsdp_params
            if self._low is not None
            and entry.sharded_param.dtype in {torch.float32, *NARROW}
            and all(
                _is_low(*place, entry.sharded_param, settings) for place in _places(entry, paths)
            )
        }
        names = ("_init_mp_dtypes", "unshard", "wait_for_unshard", "post_backward")
        methods = {n: functools.partial(getattr(self, n), getattr(group, n)) for n in names}
        patching.patch_object(table.FSDP, group, methods)
        for entry in group.fsdp_params:  # What an earlier forward pass has gathered into.
            entry.all_gather_outputs = []
            vars(entry).pop("_unsharded_param", None)

    def _init_mp_dtypes(self, own: Callable[[], None]) -> None:
        own()
        for entry in self._group.fsdp_params:
            is_cast = entry in self._narrowed and entry.orig_dtype != self._low
            entry.param_dtype = self._low if is_cast else None
            if self._mixes:
                entry.reduce_dtype = None  # The user's is for the wire alone.
        if self._mixes:
            entries = () if self.sums_in_fp32 else self._group.fsdp_params
            deferring = [entry for entry in entries if entry.defers_grad_upcast]
            self._group._fsdp_params_deferring_grad_upcast = deferring

    def unshard(self, own: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        outside_regions(own, *args, **kwargs)  # FSDP's own ops are not the model's.

    def wait_for_unshard(self, own: Callable[[], None]) -> None:
        self.unshard(own)
        for entry in self._gathered() if self.sums_in_fp32 else ():
            if entry.unsharded_param.dtype in NARROW and entry.unsharded_param.grad is None:
                entry.unsharded_param.grad_dtype = torch.float32

    def _gathered(self) -> list[Any]:
        entries = (e for e in self._group.fsdp_params if hasattr(e, "_unsharded_param"))
        return [entry for entry in entries if entry.sharded_param.requires_grad]

    def _wire_type(self, entries: list[Any]) -> Any:
        """Norms go along in 16 bits, but not a matrix that the policy keeps in fp32."""
        wide = (e for e in entries if e not in self._narrowed and e.sharded_param.dim() > 1)
        if entries[0].mp_policy.reduce_dtype is not None:
            return entries[0].mp_policy.reduce_dtype
        if self.sums_in_fp32 or any(wide) or self._narrowed.isdisjoint(entries):
            return entries[0].orig_dtype
        return self._low

    def post_backward(self, own: Callable[..., None], *args: Any) -> None:
        if entries := self._gathered():
            self._group._reduce_dtype = self._wire_type(entries)
            if not self._mixes:
                self._unify(entries)
        self.unshard(own, *args)

    def _unify(self, entries: list[Any]) -> None:
        """FSDP wants the gradients in one type. Those that wait for more are summed in fp32."""
        group = self._group
        has_sums = any(entry.unsharded_accumulated_grad is not None for entry in entries)
        fills_unused = getattr(group, "reduce_scatter_unused_params", False)  # Not in torch 2.11.
        waits = has_sums or not group.reduce_grads
        common = entries[0].orig_dtype if waits else group._reduce_dtype
        for entry in entries:
            weight = entry.unsharded_param
            if entry.unsharded_accumulated_grad is None and weight.grad is not None:
                entry.unsharded_accumulated_grad, weight.grad = weight.grad.to(common), None
            elif entry.unsharded_accumulated_grad is None and fills_unused:
                entry.unsharded_accumulated_grad = weight.new_zeros(weight.shape, dtype=common)


def _localize_gradient(weight: torch.Tensor, parameter: native.Parameter) -> None:
    """The step works on this process's part of a shard, which needs that of its `.grad`."""
    hooks = weight._post_accumulate_grad_hooks or {}
    if weight.requires_grad and _on_gradient not in hooks.values():
        weight.register_post_accumulate_grad_hook(_on_gradient)
    parameter.reduced = True
    local = parameter.weight
    if weight.grad is not None:
        local.grad = local_part(weight.grad)
    elif local.grad is not None:
        local.grad = None
        parameter.settle()


def _on_gradient(weight: torch.Tensor) -> None:
    parameter = parameter_of(weight, exact=True)
    _localize_gradient(weight, parameter)
    parameter.note_arrival()
