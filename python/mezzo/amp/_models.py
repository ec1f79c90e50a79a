"""Finds a script's models, which are the outermost modules with weights that it calls."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.utils.weak import WeakIdKeyDictionary

from mezzo._casting.ambient import ambient
from mezzo._casting.outputs import widen_outputs
from mezzo._casting.roots import modules_in, weights_in
from mezzo._casting.scopes import ScopeTracker, tracker_of
from mezzo._compat import marks, patching, table
from mezzo._config.policy import Policy
from mezzo._core import Dtype
from mezzo._extension import native
from mezzo._fused.spelled_out import stand_in_for
from mezzo._modules.state import ModuleState, module_state
from mezzo.amp._diagnosis import witness
from mezzo.amp._summary import tally


class _Thread(threading.local):
    regions = 0  # Of the drop-in's.
    in_model = False


_thread = _Thread()
_own_regions: list[None] = []  # One entry for each that `--dtype` holds open, on any thread.
_backups = WeakIdKeyDictionary()
# The models that have made a training pass since their last step, in the order of those passes.
_waiting = WeakIdKeyDictionary()
_stand_in_for: Callable[..., Any] = functools.lru_cache(maxsize=1024)(stand_in_for)


def has_own_region() -> bool:
    return bool(_own_regions)


def enter_region(dtype: Dtype, policy: Policy, exits: contextlib.ExitStack) -> None:
    exits.callback(native.enter_region(dtype, policy._native).restore)
    exits.callback(setattr, _thread, "regions", _thread.regions)
    _thread.regions += 1
    tally.note_region(dtype)
    if policy._native.has_scopes:
        exits.enter_context(ScopeTracker(for_drop_in=True).activated())


@marks.passes_through
def _call(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(module, *args, **kwargs)
    if _thread.in_model or not _is_model(module):
        return _call_in_scope(original, module, args, kwargs)
    with _Pass(module, args, kwargs) as begun:
        return begun.finish(_call_in_scope(original, module, args, kwargs))


@marks.passes_through
def _call_in_scope(original: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    call = (_thread.in_model and _stand_in(module)) or original
    tracker = tracker_of(module, True)
    if tracker is None:
        return call(module, *args, **kwargs)
    tracker.enter(module)
    try:
        return call(module, *args, **kwargs)
    finally:
        tracker.leave()


@marks.starts_no_graph
def _stand_in(module: nn.Module) -> Callable[..., Any] | None:
    stand_in = _stand_in_for(type(module))
    if stand_in is None or "forward" in vars(module) or modules._has_any_global_hook():
        return None
    has_hooks = any(value for key, value in vars(module).items() if key.endswith("_hooks"))
    return None if has_hooks or module._compiled_call_impl else stand_in


@marks.starts_no_graph
def _is_model(module: nn.Module) -> bool:
    if _thread.regions == 0 and not ambient.awaits_model():
        return False
    return module_state(module) is None and next(weights_in(module), None) is not None


class _Pass:
    """One call of a model."""

    @marks.starts_no_graph
    def __init__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        self._model, self._inputs = model, (args, kwargs)
        self._exits = contextlib.ExitStack()
        self._has_region = _thread.regions == 0 and ambient.needs_region(model)
        self._trains = ModuleState.leads_to_backward()

    @marks.starts_no_graph
    def __enter__(self) -> "_Pass":
        with contextlib.ExitStack() as exits:
            exits.callback(setattr, _thread, "in_model", False)
            _thread.in_model = True
            if self._has_region and ambient.dtype is not None and ambient.policy is not None:
                tally.has_own_regions = True
                _own_regions.append(None)
                exits.callback(_own_regions.pop)
                enter_region(ambient.dtype, ambient.policy, exits)
            self._call = witness.before(self._model, *self._inputs) if self._trains else None
            self._snapshot_buffers()
            self._exits = exits.pop_all()
        return self

    @marks.starts_no_graph
    def finish(self, output: Any) -> Any:
        self._exits.close()
        self._snapshot_buffers()
        output = widen_outputs(output) if self._has_region else output
        if self._call is not None:
            witness.after(self._call, output)
        return output

    @marks.starts_no_graph
    def __exit__(self, *exception: object) -> None:
        self._exits.close()

    def _snapshot_buffers(self) -> None:
        # The buffers of a function's transform, such as vmap, do not outlive it.
        is_script = isinstance(self._model, torch.jit.ScriptModule)
        if self._trains and not is_script and not torch._C._are_functorch_transforms_active():
            if self._model not in _backups:
                _backups[self._model] = native.BufferBackup()
            _backups[self._model].snapshot(self._model)
            _waiting[self._model] = None


def end_step(weights: Collection[torch.Tensor], skipped: bool, clip: torch.Tensor | None) -> None:
    """For the models that have some of these weights. `clip` is as in `BufferBackup::end_step`."""
    held = set(map(id, weights))
    # A model may be a part of another, and the earliest copy of a buffer has to be the last word.
    for model in reversed(list(_waiting)):
        if any(id(weight) in held for weight in weights_in(model)):
            del _waiting[model]
            _backups[model].end_step(skipped, clip)


def end_iteration() -> None:
    """A model that no step has followed, such as a GAN's critic, keeps only finite statistics."""
    for model in reversed(list(_waiting)):
        del _waiting[model]
        _backups[model].mend_statistics()


@marks.breaks_graph
def _load_state_dict(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A skipped step must not put back what was there before."""
    loaded = set(map(id, modules_in(module)))
    for model in list(_waiting):
        if not loaded.isdisjoint(map(id, modules_in(model))):
            del _waiting[model]
            _backups[model].clear()
    return original(module, *args, **kwargs)


def install() -> None:
    patching.require(table.AMP_MODELS)
    wrappers: dict[str, patching.Wrapper] = {"__call__": _call, "load_state_dict": _load_state_dict}
    patching.install(table.AMP_MODELS, lambda: wrappers, lambda *_: False)
