"""Follows the regions that are entered while Dynamo traces one graph.

Each is entered for real, so that fake tensors get their true types, and gets a pair of nodes, so
that it is entered again when the backend traces or runs the graph.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch._dynamo.bytecode_transformation import create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, SyntheticLocalSource
from torch._dynamo.variables import BuiltinVariable
from torch._guards import Source

from mezzo._casting.entry import Entry
from mezzo._casting.scopes import ScopeTracker
from mezzo._compat.marks import starts_no_graph
from mezzo._compile import facts, switches
from mezzo._core import Dtype, Policy
from mezzo._extension import native

ModuleState: TypeAlias = Any  # Its module imports this package.

_ATTRIBUTE = "_mezzo_trace"
# Dynamo recurses some 15 frames deeper for each function that it inlines, and a module's entry
# has several. Without more room, a model whose modules are nested 7 deep would not compile.
_FRAMES_FOR_AN_ENTRY = 100


@starts_no_graph
def begin_pass(state: ModuleState) -> ModuleState:
    state.before_training_pass()
    return state


@starts_no_graph
def end_pass(state: ModuleState) -> None:
    state.after_training_pass()


def _guard_value(source: Source) -> None:
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def _source_of(variable: Any) -> Source:
    if variable.source is None:
        unimplemented(
            gb_type="mezzo: object made while tracing",
            context=str(variable),
            explanation="mezzo cannot guard a module or a policy that compiled code has made.",
            hints=["Make it outside the compiled function."],
        )
    source: Source = variable.source
    return source


def _scope_class() -> str:
    region = native.current_region()
    return "" if region is None else native.scope_class(region.policy, region.scope)


class RegionTracer:
    """The arguments of its `enter` methods are Dynamo's variables."""

    def __init__(self, output: Any) -> None:
        self._output = output
        self._exits: list[contextlib.ExitStack] = []
        self._modules: list[Source] = []  # The states of those that are being called.
        self._passes: list[str] = []  # Variables of the compiled frame that hold such states.
        self.has_switches = False
        self._guard(facts.surroundings)
        output.add_cleanup_hook(self._abandon)

    @classmethod
    def of(cls, output: Any) -> "RegionTracer":
        trace: RegionTracer | None = vars(output).get(_ATTRIBUTE)
        if trace is None:
            trace = vars(output)[_ATTRIBUTE] = cls(output)
        return trace

    def enter_module(self, variable: Any, model_variable: Any) -> torch.dtype | None:
        """Returns the type to cast the outputs to, if any."""
        state: ModuleState = variable.value
        source, model = _source_of(variable), state.model
        model_variable.realize()  # By which Dynamo guards that two modules share a model.
        _guard_value(CallFunctionNoArgsSource(AttrSource(source, "facts")))
        exits = self._open()
        exits.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        sys.setrecursionlimit(sys.getrecursionlimit() + _FRAMES_FOR_AN_ENTRY)
        self._modules.append(source)
        exits.callback(self._modules.pop)
        entry = state.entry()
        if entry is Entry.MODEL:
            output_dtype: torch.dtype | None = state.output_dtype_here()
            if state.leads_to_backward():
                self._note_pass(source)
            exits.callback(state.enter_model().restore)
            self._switch(switches.to_model, model.dtype.name, model.policy.toml, state.path)
            return output_dtype
        if entry is Entry.FOLLOWING:
            exits.callback(native.enter_following().restore)
            self._switch(switches.to_following)
        elif entry is Entry.SCOPE and (region := native.current_region()):
            if region.policy.toml != model.policy.toml:
                _guard_value(AttrSource(source, "path"))
            with self._following_scope():
                exits.callback(native.enter_scope(state.path).restore)
        return None

    def enter_region(self, dtype_variable: Any, policy_variable: Any) -> None:
        dtype = getattr(Dtype, dtype_variable.as_python_constant())
        if dtype == Dtype.fp32:
            self._open().callback(native.enter_fp32().restore)
            self._switch(switches.to_fp32)
            return
        _guard_value(AttrSource(AttrSource(_source_of(policy_variable), "_native"), "toml"))
        self.enter_autocast(dtype, policy_variable.value._native, ScopeTracker.inherited_or_new())

    def enter_autocast(self, dtype: Dtype, policy: Policy, tracker: ScopeTracker) -> None:
        """Unlike the others, it takes values, on which the caller has a guard."""
        exits = self._open()
        if policy.has_scopes:
            # It tells apart scopes that were alike so far.
            self._guard(facts.scope)
            for source in self._modules:
                _guard_value(AttrSource(source, "path"))
            exits.enter_context(tracker.activated())
        exits.callback(native.enter_region(dtype, policy).restore)
        self._switch(switches.to_autocast, dtype.name, policy.toml, facts.scope())

    def enter_plain_module(self, variable: Any, tracker: ScopeTracker) -> None:
        """Does what the hooks of `tracker` do."""
        install_guard(_source_of(variable).make_guard(GuardBuilder.ID_MATCH))
        exits = self._open()
        with self._following_scope():
            tracker.enter(variable.value)
            exits.callback(tracker.leave)

    def leave(self) -> None:
        self._exits.pop().close()

    def write_ends_of_passes(self, code: PyCodegen) -> None:
        for name in self._passes:
            self._write_call(code, end_pass, SyntheticLocalSource(name))
            code.append_output(create_instruction("POP_TOP"))

    def _open(self) -> contextlib.ExitStack:
        self._exits.append(contextlib.ExitStack())
        return self._exits[-1]

    def _abandon(self) -> None:
        """Dynamo gives up in the middle of a region at each graph break there."""
        exits, self._exits = self._exits, []
        for each in reversed(exits):
            each.close()

    def _switch(self, switch: Callable[..., native.ThreadState], *arguments: str) -> None:
        self.has_switches = True
        self._guard(facts.routes)
        outer = self._output.create_node("call_function", switch, arguments, {})

        def switch_back() -> None:
            if not self._output.should_exit and outer.graph is self._output.graph:
                self._output.create_node("call_function", switches.back_to, (outer,), {})

        self._exits[-1].callback(switch_back)

    @contextlib.contextmanager
    def _following_scope(self) -> Iterator[None]:
        before = _scope_class()
        yield
        if _scope_class() != before:
            self._switch(switches.to_scope, facts.scope())

    def _guard(self, fact: Callable[[], object]) -> None:
        module = self._output.root_tx.import_source(fact.__module__)
        _guard_value(CallFunctionNoArgsSource(AttrSource(module, fact.__name__)))

    def _note_pass(self, state: Source) -> None:
        """The backup of buffers is no part of a graph, so the frame makes it around the graph."""
        root = self._output.root_tx
        code = PyCodegen(root)
        self._passes.append(self._output.new_var())
        self._write_call(code, begin_pass, state)
        code.store(self._passes[-1])
        self._output.pregraph_bytecode.extend(code.get_instructions())
        # With nothing else to do after the graph, Dynamo would take a short cut past the end.
        root.debug_locals.append((BuiltinVariable(bool), []))

    @staticmethod
    def _write_call(code: Any, function: Callable[..., Any], argument: Source) -> None:
        code.add_push_null(lambda: code.load_import_from(__name__, function.__name__))
        code(argument)
        code.call_function(1, False)
