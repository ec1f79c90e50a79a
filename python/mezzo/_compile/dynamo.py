"""Wraps the places in Dynamo where a graph begins, calls a module and goes to the backend.

Dynamo has no hooks for these. Outside regions, all that a graph gets from here is one guard.
"""

import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import eval_frame, external_utils, trace_rules
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import (
    ConstantVariable,
    TorchInGraphFunctionVariable,
    UserFunctionVariable,
)
from torch._dynamo.variables.ctx_manager import GenericContextWrappingVariable
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.amp.autocast_mode import _enter_autocast

from mezzo._casting.ambient import ambient
from mezzo._casting.outputs import widen_outputs
from mezzo._casting.scopes import ScopeTracker
from mezzo._compat import marks
from mezzo._compile import facts, switches
from mezzo._compile.edits import edits_masters
from mezzo._compile.tracer import RegionTracer
from mezzo._extension import native


class _Mark(UserFunctionVariable):
    """A call of one of the functions in `marks` that stand for the methods of `RegionTracer`."""

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        method = getattr(RegionTracer.of(tx.output), self.get_name())
        return ConstantVariable.create(method(*args))


def _is_initialized(module: torch.nn.Module) -> bool:
    return "_mezzo" in vars(module)


def _begin_graph(original: Any, tx: Any) -> Any:
    RegionTracer.of(tx.output)
    return original(tx)


def _end_frame(original: Any, output: Any, tx: Any, values: Any, code: Any, *rest: Any) -> None:
    original(output, tx, values, code, *rest)
    RegionTracer.of(output).write_ends_of_passes(code)


def _call_backend(original: Any, output: Any, graph: Any, inputs: Any) -> Any:
    has_switches = RegionTracer.of(output).has_switches or _has_ambient_regions(graph)
    if edits_masters(graph, inputs):
        warnings.warn(
            "this graph changes a 16-bit weight, so it runs uncompiled, which keeps the weight's "
            "master. To compile the rest, put @torch.compiler.disable on the function that does",
            stacklevel=2,
        )
        return _leaving_regions(graph.forward)
    if not has_switches and native.current_region() is None:
        return original(output, graph, inputs)
    backend, outer = output.compiler_fn, native.ThreadState.capture()
    without_ddp = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)
    if has_switches:
        # DDP's backend would cut the graph between the two nodes of a region.
        output.compiler_fn = without_ddp
    # See Note [Kernels in compiled graphs]. Other backends may know only ATen's ops.
    is_inductor = getattr(without_ddp, "__name__", None) == "inductor"
    outer_test = native.exchange_traced_test(_is_traced if is_inductor else None)
    config: Any = torch.compiler.config
    try:
        with config.patch(cache_key_tag=config.cache_key_tag + facts.cache_tag()):
            compiled = original(output, graph, inputs)
    finally:
        native.exchange_traced_test(outer_test)
        output.compiler_fn = backend
        outer.restore()
    runs_switches = has_switches and getattr(compiled, "__self__", compiled) is graph
    return _leaving_regions(compiled) if runs_switches else compiled


def _has_ambient_regions(graph: torch.fx.GraphModule) -> bool:
    """Under `mezzo.amp`, the nodes of `torch.autocast` enter and leave regions too."""
    parts = (part for part in graph.modules() if isinstance(part, torch.fx.GraphModule))
    nodes = (node for part in parts for node in part.graph.nodes)
    return ambient.policy is not None and any(n.target is _enter_autocast for n in nodes)


def _is_traced(tensor: torch.Tensor) -> bool:
    return type(tensor) is FunctionalTensor


def _leaving_regions(graph: Callable[..., Any]) -> Callable[..., Any]:
    """A graph has no `finally`."""

    def run(*args: Any) -> Any:
        outer = native.ThreadState.capture()
        try:
            return graph(*args)
        finally:
            outer.restore()

    return run


def _call_module(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if ambient.policy and ambient.dtype and ambient.needs_region(variable.value):
        tracer = RegionTracer.of(tx.output)
        tracer.enter_autocast(ambient.dtype, ambient.policy._native, ScopeTracker(for_drop_in=True))
        try:
            output = _call_module(original, variable, tx, args, kwargs)
        finally:
            tracer.leave()
        widen: Any = widen_outputs
        return UserFunctionVariable(widen).call_function(tx, [output], {})
    tracker = ScopeTracker.active()
    if tracker is None or native.current_model() or _is_initialized(variable.value):
        return original(variable, tx, args, kwargs)
    if torch._dynamo.config.nested_graph_breaks:
        unimplemented(
            gb_type="mezzo: scope rules with nested graph breaks",
            context=str(variable),
            explanation="After a nested graph break, mezzo.autocast would not know the scope.",
            hints=["Use mezzo.initialize, or turn nested_graph_breaks off."],
        )
    tracer = RegionTracer.of(tx.output)
    tracer.enter_plain_module(variable, tracker)
    try:
        return original(variable, tx, args, kwargs)
    finally:
        tracer.leave()


def _call_shared_subgraph(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """`nested_compile_region` traces once for all its calls, whatever region each is in."""
    if native.current_region() is None:
        return original(variable, tx, args, kwargs)
    return args[0].call_function(tx, list(args[1:]), kwargs)


def _guard_forward(original: Any, source: Any, module: torch.nn.Module) -> None:
    """Dynamo would guard on the identity of the `ModuleState`, and compile each layer anew."""
    if source and _is_initialized(module) and vars(module).get("forward") is module._mezzo:
        install_guard(AttrSource(source, "forward").make_guard(GuardBuilder.TYPE_MATCH))
    else:
        original(source, module)


def _represent_object(original: Any, builder: Any, value: object) -> Any:
    if not isinstance(value, marks.Enterable):
        return original(builder, value)
    builder.install_guards(GuardBuilder.TYPE_MATCH)
    variable = GenericContextWrappingVariable(value, source=builder.source)  # type: ignore[arg-type]
    return builder.tx.output.side_effects.track_object_existing(value, variable)


def _wrap_module(original: Any, wrapper: Any) -> None:
    """No graph starts in the `forward` of torch's own modules, which mezzo has replaced."""
    original(wrapper)
    module, context = wrapper._orig_mod, wrapper.dynamo_ctx
    if _is_initialized(module) and not isinstance(context, eval_frame.DisableContext):
        forward = module._mezzo.__wrapped__
        if isinstance(forward, types.MethodType) and trace_rules.check(forward):
            wrapper.forward = context(external_utils.wrap_inline(module))


def _call_with_hooks(state: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What Dynamo traces in place of `native.call_module`."""
    return state.call_with_hooks(*args, **kwargs)


def _name_of(function: Any) -> str:
    return f"{function.__module__}.{function.__name__}"


def register_functions() -> None:
    for mark in (marks.enter_module, marks.enter_region, marks.leave):
        trace_rules.manual_torch_name_rule_map[_name_of(mark)] = _Mark
    for switch in switches.ALL:
        torch.fx.node.has_side_effect(switch)
        # Graphs that call anything else are not cached on disk.
        cacheable = trace_rules.torch_non_c_binding_in_graph_functions
        cacheable[_name_of(switch)] = TorchInGraphFunctionVariable
    trace_rules.get_torch_obj_rule_map.cache_clear()
    torch.compiler.substitute_in_graph(native.call_module)(_call_with_hooks)


WRAPPERS: dict[str, Callable[..., Any]] = {
    "run": _begin_graph,
    "codegen_suffix": _end_frame,
    "call_user_compiler": _call_backend,
    "call_function": _call_module,
    "guard_to_detect_forward_monkeypatching": _guard_forward,
    "wrap_user_defined": _represent_object,
    "_initialize": _wrap_module,
    "_call_function": _call_shared_subgraph,
}
