"""Makes each module of a model enter the model's region when it is called."""

import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from mezzo import _core
from mezzo._casting.entry import Entry, plan_entry
from mezzo._casting.numbers import InputCounts
from mezzo._casting.outputs import cast_outputs
from mezzo._compat import marks, patching, table
from mezzo._config.dtypes import parse_dtype
from mezzo._config.settings import Settings
from mezzo._extension import NARROW, TORCH_DTYPES, native, outside_regions
from mezzo._fused.spelled_out import stand_in_for
from mezzo._masters.averaged_models import follow_averaged_models
from mezzo._masters.parametrizations import follow_parametrizations
from mezzo._masters.schedule_free import follow_schedule_free
from mezzo._masters.weights import (
    load_weights,
    own_buffers,
    own_weights,
    register,
    require_fit,
    set_owner,
    sweep_with_collector,
)
from mezzo._modules.plain_calls import allow_plain_calls
from mezzo._optim.outsiders import watch_outsiders
from mezzo._optim.state import OptimizerState
from mezzo._parallel import STRATEGIES
from mezzo._pickles import public_in
from mezzo._regions import prepare_for

ATTRIBUTE = "_mezzo"

public_in("mezzo.pickling")(native.call_module)


@public_in("mezzo.pickling")
class ModelState:
    """What the modules of one model share. A copy is another model, without an optimizer."""

    _ids = itertools.count(1)

    def __init__(self, settings: Settings) -> None:
        prepare_for(settings.policy)
        allow_plain_calls()
        follow_parametrizations()
        follow_averaged_models()
        follow_schedule_free()
        watch_outsiders()
        sweep_with_collector()
        patching.install(table.COPYING, lambda: {"__setstate__": _set_state}, lambda *_: False)
        for strategy in STRATEGIES:
            strategy.install()
        self.settings = settings
        self.id = next(self._ids)
        is_plain = settings.opt_level == "O0"
        self.dtype = _core.Dtype.fp32 if is_plain else parse_dtype(settings.dtype, "dtype")
        self.policy = settings.policy._native
        output = settings.output_dtype
        self.output_dtype = None if output is None else TORCH_DTYPES[parse_dtype(output, "type")]
        self.facts = (self.dtype.name, self.policy.toml, str(self.output_dtype))
        self.casts_parts = True  # Whether a submodule that is called directly casts its outputs.
        self.backup = native.BufferBackup()
        self.input_counts = InputCounts()
        self.statistics_backup = native.BufferBackup()  # For one pass that records no graph.
        self.optimizers: weakref.WeakSet[OptimizerState] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelState, (self.settings,), None if self.casts_parts else {"casts_parts": False}


@public_in("mezzo.pickling")
class ModuleState:
    """Replaces a module's `forward`, and keeps the masters of the module's own weights.

    Forward hooks would miss a direct call of `forward`, and leave the region on after Ctrl-C.
    The reference to the module is weak, so that `del model` frees it at once.
    """

    def __init__(
        self, module: nn.Module, model: ModelState, path: str, forward: Callable[..., Any] | None
    ) -> None:
        self._module = weakref.ref(module)
        self._forward = forward  # What the instance had in place of its class's, if anything.
        # Called with the module, in place of its class's `forward`. A graph does without.
        self.stand_in = stand_in_for(type(module))
        self.model = model
        self.path = path
        self.parameters: dict[str, native.Parameter] = {}

    @property
    @marks.starts_no_graph
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError("this forward has outlived its module; keep the module itself")
        return module

    @property
    @marks.starts_no_graph
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own `forward`, which is also where `inspect.signature` looks."""
        module = self.module
        return self._forward or type(module).forward.__get__(module)

    @property
    def __name__(self) -> str:
        return "forward"

    @property
    def __code__(self) -> types.CodeType:
        """`torch.export` reads it before it calls the model, where it gets a proper error."""
        return self.__wrapped__.__code__

    @marks.passes_through
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module  # The Dynamo of torch 2.11 traces `partial`, but not `__get__`.
        stand_in = None if torch.compiler.is_compiling() else self.stand_in
        forward = self._forward or functools.partial(stand_in or type(module).forward, module)
        return self._run(forward, args, kwargs)

    def has_own_forward(self) -> bool:
        """Whether no one has replaced the module's `forward`, before mezzo or since."""
        return self._forward is None and vars(self.module).get("forward") is self

    @marks.passes_through
    def call_with_hooks(self, /, *args: Any, **kwargs: Any) -> Any:
        """Replaces `_call_impl`, so that the module's hooks run in the region too."""
        module = self.module
        return self._run(functools.partial(type(module)._call_impl, module), args, kwargs)

    @marks.passes_through
    def call_compiled(self, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """After an earlier `module.compile()`, calls go past `_call_impl`."""
        return self._run(compiled, args, kwargs)

    @marks.passes_through
    def _run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if marks.is_exporting():
                return self._run_in_export(function, args, kwargs)
            if torch.compiler.is_dynamo_compiling():
                return self._run_in_graph(function, args, kwargs)
        entry = self.entry()
        if entry is Entry.MODEL:
            return self._run_as_outermost(function, args, kwargs)
        if entry is Entry.FOLLOWING:
            outer = native.enter_following()
        elif entry is Entry.SCOPE:
            outer = native.enter_scope(self.path)
        else:
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            outer.restore()

    def _run_in_graph(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """See Note [Regions under torch.compile]."""
        output_dtype = marks.enter_module(self, self.model)
        try:
            output = function(*args, **kwargs)
        finally:
            marks.leave()
        return output if output_dtype is None else cast_outputs(output, output_dtype)

    def facts(self) -> tuple[Any, ...]:
        """Modules of one class that agree in these can share a compiled graph."""
        model = self.model
        return (
            model.facts,
            native.scope_class(model.policy, self.path),
            bool(self.path) and not model.casts_parts,
            native.current_model() == model.id,
        )

    def _run_in_export(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if module_state(self.module) is self:
            raise RuntimeError(
                "torch.export cannot follow mezzo's casts; use mezzo.export(model, args, path)"
            )
        return function(*args, **kwargs)  # Detached, but someone's wrapper of `forward` has it.

    @marks.starts_no_graph
    def entry(self) -> Entry:
        inside = native.current_model() == self.model.id
        return plan_entry(
            inside_model=inside,
            lacks_casts=inside and self._lacks_casts(),
            has_scopes=native.has_scopes(),
        )

    def _lacks_casts(self) -> bool:
        """`with torch.autocast(enabled=False): layer(x.float())` counts on fp32 weights."""
        if torch.is_autocast_enabled("cpu") and torch.is_autocast_enabled("cuda"):
            return False
        return any(
            weight.dtype in NARROW
            and not torch.is_autocast_enabled("cpu" if weight.is_cpu else "cuda")
            for weight in own_weights(self.module).values()
        )

    @marks.passes_through
    def _run_as_outermost(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        output_dtype = self.output_dtype_here()
        trains = self.leads_to_backward()
        guards_buffers = not trains and self._may_spoil_buffers()
        if trains:
            self.before_training_pass()
        elif guards_buffers:
            self._before_pass_without_graph()
        self.model.input_counts.hint(self.module, self.path, args, kwargs)
        outer = self._enter_outermost()
        try:
            output = function(*args, **kwargs)
        finally:
            outer.restore()
        if trains:
            self.after_training_pass()
        elif guards_buffers:
            self._after_pass_without_graph()
        return output if output_dtype is None else cast_outputs(output, output_dtype)

    @marks.starts_no_graph
    def output_dtype_here(self) -> torch.dtype | None:
        """What an outermost call that is made now casts its outputs to."""
        caller_casts = native.current_model() and torch.is_autocast_enabled("cpu")
        if caller_casts or (self.path and not self.model.casts_parts):
            return None
        return self.model.output_dtype

    @staticmethod
    @marks.starts_no_graph
    def leads_to_backward() -> bool:
        # Inside an autograd function, such as a reentrant checkpoint, both kinds of AD are off.
        in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        return torch.is_grad_enabled() or in_function

    @marks.starts_no_graph
    def enter_model(self) -> native.ThreadState:
        model = self.model
        return native.enter_model(
            model.dtype, model.policy, self.path, model.id, self.module.training
        )

    @marks.starts_no_graph
    def _enter_outermost(self) -> native.ThreadState:
        """Outside a pass, a parametrized weight is computed from the masters."""
        if native.current_model() or not isinstance(self.module, ParametrizationList):
            return self.enter_model()
        outer = native.enter_fp32()
        self.enter_model()
        return outer

    @marks.starts_no_graph
    def before_training_pass(self) -> None:
        for optimizer in self.model.optimizers:
            optimizer.before_call(self)
        self._snapshot_buffers()

    @marks.starts_no_graph
    def after_training_pass(self) -> None:
        self._snapshot_buffers()

    def _snapshot_buffers(self) -> None:
        if self.model.optimizers:
            self.model.backup.snapshot(self.module)

    @marks.starts_no_graph
    def _may_spoil_buffers(self) -> bool:
        """A teacher's BatchNorm keeps statistics under `no_grad` too, and fp16 may overflow."""
        model = self.model
        return self.module.training and (model.dtype == _core.Dtype.fp16 or bool(model.optimizers))

    @marks.starts_no_graph
    def _before_pass_without_graph(self) -> None:
        """A skipped step would undo good statistics too, so these are checked on their own."""
        self.model.statistics_backup.snapshot_part(self.module, True)
        if self.model.optimizers:
            self.model.backup.snapshot_part(self.module, False)

    @marks.starts_no_graph
    def _after_pass_without_graph(self) -> None:
        self.model.statistics_backup.snapshot_part(self.module, True)
        self.model.statistics_backup.mend_statistics()
        if self.model.optimizers:
            self.model.backup.snapshot_part(self.module, False)

    def apply_to_tensors(self, /, *args: Any, **kwargs: Any) -> Any:
        """Replaces `_apply`, so that what belongs to a weight moves with it in `to`."""
        module = self.module
        buffers = own_buffers(module)
        try:
            # Copies in a forward pass would be of the 16-bit values.
            return outside_regions(type(module)._apply, module, *args, **kwargs)
        finally:
            self.model.input_counts.forget_buffers()
            for parameter in self.parameters.values():
                parameter.follow_weight()
            native.sweep_masters()
            for name, buffer in own_buffers(module).items():
                if buffer is not buffers.get(name):
                    self.model.backup.follow(module, name, buffer)

    def __reduce__(self) -> tuple[Any, ...]:
        current = own_weights(self.module)
        kept = {name: p for name, p in self.parameters.items() if p.weight is current.get(name)}
        return ModuleState, (self.module, self.model, self.path, self._forward), kept

    def __setstate__(self, parameters: dict[str, native.Parameter]) -> None:
        self.parameters = {name: register(p) for name, p in parameters.items()}
        for parameter in self.parameters.values():
            parameter.follow_weight()
            set_owner(parameter, self.module)
        follow_moves(self.module, self)  # Older pickles lack that.


def module_state(module: nn.Module) -> ModuleState | None:
    return module.__dict__.get(ATTRIBUTE)


def models_among(modules: Iterable[nn.Module]) -> list[ModelState]:
    states = (module_state(module) for module in modules)
    return list(dict.fromkeys(state.model for state in states if state is not None))


def _set_state(original: Any, module: nn.Module, attributes: Any) -> None:
    original(module, attributes)
    follow_copy(module)


def follow_copy(module: nn.Module) -> None:
    """A shallow copy, as from `copy.copy`, has the methods that are bound to the original."""
    state = module_state(module)
    if state is None or state._module() is module:
        return
    own = ModuleState(module, state.model, state.path, state._forward)
    own.parameters = state.parameters
    vars(module).pop("_compiled_call_impl", None)
    for name, value in list(vars(module).items()):
        if value is state:
            vars(module)[name] = own
        elif (
            isinstance(value, functools.partial)
            and getattr(value.func, "__module__", "") == "mezzo.pickling"
        ):
            vars(module)[name] = functools.partial(value.func, module)
    follow_hooks(module, own)
    follow_moves(module, own)


def follow_hooks(module: nn.Module, state: ModuleState) -> None:
    if patching.missing_name(table.MODULE_HOOKS):
        return
    calls = {"_call_impl": functools.partial(native.call_module, state)}
    if (compiled := module._compiled_call_impl) is not None:
        calls["_compiled_call_impl"] = functools.partial(state.call_compiled, compiled)
    patching.patch_object(table.MODULE_HOOKS, module, calls)


def follow_moves(module: nn.Module, state: ModuleState) -> None:
    if patching.missing_name(table.MOVING):
        vars(module).update(dict.fromkeys(("to", "cpu", "cuda"), _refuse_move))
    else:
        patching.patch_object(table.MOVING, module, {"_apply": state.apply_to_tensors})


def _refuse_move(*args: object, **kwargs: object) -> None:
    patching.require(table.MOVING)


@public_in("mezzo.pickling")
def before_load(
    module: nn.Module, stored: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: object
) -> None:
    state = module_state(module)
    if state is None:
        return
    if not prefix:
        require_fit(module, stored)
    state.model.backup.clear()
    assign = metadata.get("assign_to_params_buffers", False)
    exact = state.model.settings.exact
    state.parameters |= load_weights(module, stored, prefix, exact=exact, assign=assign)
