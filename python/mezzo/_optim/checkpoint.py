"""The masters and the loss scale in an optimizer's `state_dict`. docs/formats.md has the format."""

import warnings
from collections.abc import Callable, Mapping
from operator import methodcaller
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from mezzo._config.dtypes import parse_16_bit_dtype
from mezzo._extension import NARROW, TORCH_DTYPES, native
from mezzo._masters.weights import is_sharded, parameter_of
from mezzo._optim.moments import coded_moments, decoded_moments, encoded_moments
from mezzo._optim.rules import descends_from_torch, rule_of
from mezzo._optim.state import OptimizerState
from mezzo._parallel import dcp
from mezzo._parallel.dcp import KEY as KEY
from mezzo._parallel.dcp import keys_of
from mezzo._snapshot import Snapshot

# The state in torch.optim that has its parameter's shape.
_ELEMENTWISE = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum"}
    | {"acc_delta", "grad_avg", "ax", "prev", "step_size", "variance"}
)


def attach(state: OptimizerState) -> Callable[..., Any]:
    """Registers the hooks, and returns what is to replace `load_state_dict`."""
    pending: list[_Load] = []

    def before_save(_: Optimizer) -> None:
        state.control.await_check()  # It corrects counts of steps that other hooks may copy.

    def after_save(optimizer: Optimizer, stored: dict[str, Any]) -> None:
        state.synchronize()
        storage = enumerate(parameter.master_storage() for parameter in state.parameters)
        stored[KEY] = state.control.state() | {
            "shapes": [list(weight.shape) for weight in state.weights],
            "masters": {index: tensor for index, tensor in storage if tensor is not None},
        }
        for group in stored["param_groups"]:
            group.pop(KEY, None)
        is_for_dcp = dcp.is_wanted()
        if not is_for_dcp:
            stored[KEY]["unfit_for_int8"] = state.settings.state_dtype == "int8" and not any(
                map(coded_moments, stored["state"].values())
            )
        if is_for_dcp or state.shards:
            _decode(state, stored)
        if is_for_dcp:
            dcp.fold(state, stored)

    def before_load(optimizer: Optimizer, stored: dict[str, Any]) -> None:
        state.synchronize()
        dcp.unfold(stored)
        pending[:] = [_Load(state, stored)]
        _cast_ahead(state, stored)

    def load_state_dict(state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Loads all or nothing."""
        optimizer = state.optimizer
        own = state.replaced.get("load_state_dict")
        own = own or type(optimizer).load_state_dict.__get__(optimizer)
        before = Snapshot({optimizer, state.local_optimizer})
        pending.clear()
        try:
            result = own(state_dict, *args, **kwargs)
            # Some optimizers, such as those of bitsandbytes, load without running the hooks.
            if not pending and isinstance(state_dict, Mapping) and KEY in state_dict:
                state.synchronize()
                pending.append(_Load(state, dict(state_dict)))
                pending[0].finish()
        except BaseException:
            if not (pending and pending[0].finished):
                before.put_back()
            raise
        finally:
            pending.clear()
        return result

    state.optimizer.register_state_dict_pre_hook(before_save, prepend=True)
    state.optimizer.register_state_dict_post_hook(after_save)
    state.optimizer.register_load_state_dict_pre_hook(before_load)
    state.optimizer.register_load_state_dict_post_hook(lambda _: pending[0].finish(), prepend=True)
    return load_state_dict


def _decode(state: OptimizerState, stored: dict[str, Any]) -> None:
    """For a checkpoint that may be cut anew, which blocks of codes cannot be."""
    entries = stored["state"]
    for key, weight in zip(keys_of(stored), state.weights, strict=True):
        if moments := decoded_moments(weight, entries.get(key)):
            entries[key] = entries[key] | moments


def _keeps_stored_types(state: OptimizerState, weight: torch.Tensor) -> bool:
    return weight.dtype in NARROW or state.settings.state_dtype in {"bf16", "int8"}


def _cast_ahead(state: OptimizerState, stored: dict[str, Any]) -> None:
    """torch casts state to its weight's type, and warns of it. `_Load.finish` undoes the cast."""
    stored["state"] = entries = dict(stored["state"])
    for key, weight in zip(keys_of(stored), state.weights, strict=True):
        if coded := coded_moments(entries.get(key)):  # A cast would take up to 4 times the memory.
            entries[key] = entries[key] | dict.fromkeys(coded)
        if _keeps_stored_types(state, weight) and isinstance(entries.get(key), dict):
            cast = tree_map_only(torch.Tensor, methodcaller("to", weight.dtype), entries[key])
            entries[key] = cast | {name: entries[key][name] for name in cast.keys() & {"step"}}


def warn_of_early_load(optimizer: Optimizer, dtype: str) -> None:
    """A plain optimizer drops a checkpoint's masters, and casts its state to the weights' type.

    mezzo is not there to see it happen, so this looks for the traces of each.
    """
    stepped = {
        weight: entry
        for weight, entry in optimizer.state.items()
        if isinstance(weight, torch.Tensor) and not weight.is_meta and _has_stepped(entry)
    }
    moments = (entry[name] for entry in stepped.values() for name in _ELEMENTWISE & entry.keys())
    if any(getattr(moment, "dtype", None) in NARROW for moment in moments):
        trace = "its state has only 16 bits"
    elif _lost_masters(list(stepped), TORCH_DTYPES[parse_16_bit_dtype(dtype)]):
        trace = f"its weights are rounded to {dtype} and have no masters"
    else:
        return
    warnings.warn(
        f"the {type(optimizer).__name__} optimizer has taken steps, but {trace}. That is what "
        f"remains of a checkpoint that was loaded too early; load it after the optimizer has been "
        f"initialized",
        stacklevel=4,
    )


def _has_stepped(entry: Any) -> bool:
    """Adagrad makes its state before the first step."""
    return isinstance(entry, dict) and bool(entry) and bool(entry.get("step", 1))


def _lost_masters(weights: list[torch.Tensor], dtype: torch.dtype) -> bool:
    """Steps in fp32 leave next to no weight on a 16-bit number. Norms never had 16 bits."""
    sizes = {True: 0, False: 0}
    for weight in weights:
        if is_sharded(weight):
            continue
        if weight.dim() > 1 and weight.numel() >= 32 and weight.dtype in {torch.float32, dtype}:
            values = parameter_of(weight, exact=False).value()
            sizes[bool(values.any()) and values.to(dtype).float().equal(values)] += weight.numel()
    return sizes[True] > sizes[False]


class _Load:
    """A checkpoint that fits. Making one changes nothing, and `finish` changes the masters last."""

    def __init__(self, state: OptimizerState, stored: dict[str, Any]) -> None:
        self._state = state
        self._control_state: native.ControlState | None = None
        self._masters: dict[int, torch.Tensor] = {}
        self._restoration = native.Restoration()
        self._encodes = state.settings.state_dtype == "int8" and bool(
            rule_of(state.local_optimizer)
        )
        if not {"state", "param_groups"} <= stored.keys():
            raise ValueError(
                f"this is not an optimizer's state dict: it has the keys {list(stored)[:5]}, "
                f'not "state" and "param_groups"'
            )
        if KEY in stored:
            self._read_extras(stored[KEY])
        self._require_same_groups(stored["param_groups"])
        entries = (stored["state"].get(key) for key in keys_of(stored))
        self._entries = {index: entry for index, entry in enumerate(entries) if entry is not None}
        for index, entry in self._entries.items():
            self._require_fitting_state(index, entry)

    def _require_fitting_state(self, index: int, entry: Any) -> None:
        if descends_from_torch(self._state.local_optimizer):
            for name in _ELEMENTWISE & entry.keys():
                if isinstance(entry[name], torch.Tensor):
                    self._require_shape(index, entry[name].shape)
        for name, moment in coded_moments(entry).items():
            native.require_intact_codes(name, moment)
            self._require_shape(index, moment["codes"].shape)
            if is_sharded(self._state.weights[index]):
                raise ValueError(
                    "the checkpoint's 8-bit moments cannot be cut into shards; load it without "
                    "FSDP, and save it again with torch.distributed.checkpoint"
                )

    def _read_extras(self, extras: Any) -> None:
        try:
            self._control_state = native.ControlState(extras)
            self._encodes &= not extras.get("unfit_for_int8")  # Rounding would spoil the resume.
            self._masters = {int(index): tensor for index, tensor in extras["masters"].items()}
            shapes = [
                *enumerate(extras["shapes"]),
                *((i, t.shape) for i, t in self._masters.items()),
            ]
        except (AttributeError, KeyError, RuntimeError, TypeError) as error:
            raise ValueError(
                f'the "{KEY}" entry of the optimizer\'s checkpoint is damaged ({error!r}); load '
                f"another checkpoint, or delete the entry to go on without its masters and scale"
            ) from error
        for index, shape in shapes:
            self._require_shape(index, shape)

    def _require_same_groups(self, groups: list[dict[str, Any]]) -> None:
        stored = [len(group["params"]) for group in groups]
        here = [len(group["params"]) for group in self._state.optimizer.param_groups]
        if stored != here:
            raise ValueError(
                f"the checkpoint has groups of {stored} parameters, but the optimizer has {here}; "
                f"build the optimizer as it was when the checkpoint was saved"
            )

    def _require_shape(self, index: int, shape: Any) -> None:
        weights = self._state.weights
        here = tuple(weights[index].shape) if 0 <= index < len(weights) else None
        if tuple(shape) != here:
            found = "the optimizer has no such parameter" if here is None else f"here it has {here}"
            raise ValueError(
                f"in the checkpoint parameter {index} has shape {tuple(shape)}, but {found}; "
                f"load it into the model that it was saved from"
            )

    @property
    def finished(self) -> bool:
        return self._restoration.finished

    def _state_of(self, weight: torch.Tensor, stored: Any) -> Any:
        """In place of what torch has loaded, which it has cast to the weight's type."""
        loaded = self._state.local_optimizer.state[weight]
        entry = _uncast(loaded, stored if _keeps_stored_types(self._state, weight) else loaded)
        for name, moment in coded_moments(stored).items():
            entry[name] = {key: part.to(weight.device, copy=True) for key, part in moment.items()}
        if self._encodes:
            entry.update(encoded_moments(weight, entry))
        elif moments := decoded_moments(weight, entry):
            entry.update(moments)
        return entry

    def finish(self) -> None:
        state = self._state
        for index, entry in self._entries.items():
            weight = state.weights[index]
            state.local_optimizer.state[weight] = self._state_of(weight, entry)
        if state.local_optimizer is not state.optimizer:
            state.optimizer.state.clear()  # A rounded copy that nothing reads.
        for index, storage in self._masters.items() if state.settings.exact else ():
            self._restoration.add(state.parameters[index], storage)
        self._restoration.finish(state.control, self._control_state)
        self._entries, self._masters = {}, {}


def _uncast(loaded: Any, stored: Any) -> Any:
    """`loaded`, with each tensor replaced by a copy of the stored one on the same device."""
    if isinstance(loaded, torch.Tensor) and isinstance(stored, torch.Tensor):
        return stored.detach().to(loaded.device, copy=True)
    if isinstance(loaded, dict) and isinstance(stored, Mapping):
        return {key: _uncast(value, stored.get(key)) for key, value in loaded.items()}
    if type(loaded) in {list, tuple} and isinstance(stored, list | tuple):
        return type(loaded)(map(_uncast, loaded, stored))
    return loaded
