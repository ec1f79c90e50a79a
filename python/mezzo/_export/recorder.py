"""Notes, while the fp32 model is traced, how training would have run each op.

Nothing is cast meanwhile. Autocast's flags are set as in training, since models read them and
`torch.autocast` changes them, but they only tell the type that an op would have had.
"""

import contextlib
import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.amp import autocast_mode
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from mezzo import _core, _regions
from mezzo._casting.entry import Entry, plan_entry
from mezzo._casting.outputs import cast_outputs
from mezzo._config.policy import Policy, as_policy
from mezzo._core import Dtype
from mezzo._extension import NARROW, TORCH_DTYPES, native
from mezzo._modules.state import ModelState, models_among, module_state
from mezzo._train.temporary import widened

# A node's stack trace ends with its call's index. Nothing else of an FX node's metadata survives
# decomposition, translation and inlining, in subgraphs too.
_LABEL = "\nmezzo call {}"
LABEL_PATTERN = re.compile(r"\nmezzo call (\d+)")

_DTYPES = {torch_dtype: dtype for dtype, torch_dtype in TORCH_DTYPES.items()}
_NARROWING = (torch.Tensor.half, torch.Tensor.bfloat16)
_CONVERSIONS = (
    *_NARROWING,
    torch.Tensor.float,
    torch.Tensor.to,
    torch.Tensor.type,
    torch.Tensor.type_as,
)
_REDUCTIONS = ("none", "mean", "sum")


@dataclasses.dataclass(frozen=True)
class Call:
    """One op of the trace, and where training would have run it."""

    op: str
    dtype: Dtype  # fp32 where casts are off.
    policy: Policy
    scope: str
    ruling: _core.Ruling | None  # None where casts are off.
    wide: bool  # It computes in fp32, by its class or because it follows an fp32 input.


@dataclasses.dataclass(frozen=True)
class _Place:
    policy: Policy | None = None  # None outside any model, and in `mezzo.fp32()`.
    scope: str = ""
    model: ModelState | None = None
    binds_models: bool = False


class Recorder(TorchFunctionMode):
    """Keeps the trace of `root` in fp32, and with `casts` fills `calls`."""

    def __init__(self, root: nn.Module, *, casts: bool) -> None:
        super().__init__()
        self._root = root
        self._states = {
            m: s for m in root.modules() if casts and (s := module_state(m)) is not None
        }
        self._models = models_among(self._states)
        self._place = _Place()
        self._tracer: Any = None
        self._last: Any = None  # The newest node that has been noted.
        # The tensors that are known to be fp32 in training too, and whether that goes back to a
        # cast in the model's code. No weight is among them, so the level does not change the file.
        self._wide: dict[fx.Node, bool] = {}
        self.calls: list[Call] = []
        self.copies: dict[int, torch.Tensor] = {}  # As `as_plain_fp32` yields them.

    @property
    def dtype(self) -> Dtype:
        """The file's 16-bit type, or fp32 if it needs none."""
        outputs = (_DTYPES[model.output_dtype or torch.float32] for model in self._models)
        dtypes = (*(m.dtype for m in self._models), *(c.dtype for c in self.calls), *outputs)
        return next((dtype for dtype in dtypes if dtype != Dtype.fp32), Dtype.fp32)

    @property
    def policy(self) -> Policy:
        return self._models[0].settings.policy

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """For a root that `as_plain_fp32` holds, which also takes the wrappers away again."""
        for module in {self._root, *self._states}:
            for name in ("forward", "_call_impl"):
                vars(module)[name] = self._wrapped(module, getattr(module, name))
        outer, _regions.thread.diversion = _regions.thread.diversion, self._region
        try:
            yield
        finally:
            _regions.thread.diversion = outer

    def _wrapped(self, module: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
        needs_notes = module is self._root and bool(self._states)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                if needs_notes:  # The exporter's second try; it reports the first one's error.
                    raise RuntimeError("a strict trace would not show the policy's regions")
                return function(*args, **kwargs)
            if self._tracer is None and proxy_tensor.get_proxy_mode() is not None:
                return self._run_root(module, function, args, kwargs)
            with self._module(module):
                return function(*args, **kwargs)

        return wrapper

    def _run_root(self, module: nn.Module, function: Any, args: Any, kwargs: Any) -> Any:
        self._tracer = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
        graph = self._tracer.graph
        self._last = next(iter(reversed(graph.nodes)), graph._root)
        inputs = (self._node_of(value) for value in tree_leaves((args, kwargs)))
        self._wide = dict.fromkeys(filter(None, inputs), False)
        self.calls.clear()
        # The fp32 region is for ops that pass by this mode, such as those of a scripted function.
        outer = native.enter_fp32() if self._states else native.ThreadState.capture()
        try:
            with self, self._module(module):
                output = function(*args, **kwargs)
            with torch._C._DisableAutocast():
                output = self._cast_outputs(module, output)
        finally:
            outer.restore()
            self._tracer = None
        for node in reversed(graph.nodes):
            if node.target in (autocast_mode._enter_autocast, autocast_mode._exit_autocast):
                graph.erase_node(node)
        return output

    def _node_of(self, value: object) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        return proxy_tensor.get_proxy_slot(value, self._tracer, None, lambda slot: slot.proxy.node)

    def _cast_outputs(self, module: nn.Module, output: Any) -> Any:
        if module not in self._states:
            return output
        model = self._states[module].model
        if model.output_dtype is not None:
            return cast_outputs(output, model.output_dtype)
        narrow = cast_outputs(output, TORCH_DTYPES[model.dtype])
        return tree_map(lambda a, b: a if self._node_of(a) in self._wide else b, output, narrow)

    def _module(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        state = self._states.get(module)
        if state is None:
            return contextlib.nullcontext()
        place = dataclasses.replace(self._place, scope=state.path, model=state.model)
        # The types of the weights play no part, so that the level does not change the file.
        inside = state.model is self._place.model
        entry = plan_entry(inside_model=inside, lacks_casts=False, has_scopes=True)
        if entry is not Entry.MODEL or place.binds_models:
            return self._entered(place, None)
        place = dataclasses.replace(place, policy=state.model.settings.policy)
        return self._entered(place, state.model.dtype)

    def _region(
        self, dtype: Dtype, policy: Policy | None
    ) -> contextlib.AbstractContextManager[None]:
        place = dataclasses.replace(self._place, policy=policy, binds_models=policy is None)
        return self._entered(place, dtype if self._states else None)

    @contextlib.contextmanager
    def _entered(self, place: _Place, dtype: Dtype | None) -> Iterator[None]:
        self._note_new_nodes()
        flags, outer, self._place = native.ThreadState.capture(), self._place, place
        if dtype is not None:
            for device in ("cpu", "cuda"):
                torch.set_autocast_enabled(device, dtype != Dtype.fp32 or place.binds_models)
                if dtype != Dtype.fp32 or place.binds_models:
                    torch.set_autocast_dtype(device, TORCH_DTYPES[dtype])
        try:
            yield
            self._note_new_nodes()
        finally:
            self._place = outer
            flags.restore()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # In a branch of `torch.cond` and its like.
            return func(*args, **kwargs)
        if not any(isinstance(a, torch.Tensor | torch.dtype) for a in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        args, kwargs = tree_map(lambda value: self.copies.get(id(value), value), (args, kwargs))
        self._note_new_nodes()
        was_widened = bool(args) and self._wide.get(self._node_of(args[0]), False)
        with torch._C._DisableAutocast():
            result = _call_in_fp32(func, args, kwargs)
        self._note_new_nodes()
        if func in _CONVERSIONS and (node := self._node_of(result)) and _floats(node):
            types = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)]
            # Here `x.to(torch.float32)` and `x.to(y.dtype)` look alike. Of two such casts in a
            # row, the first is taken to widen and the second to go back.
            if func is torch.Tensor.float or (types == [torch.float32] and not was_widened):
                self._wide[node] = True
            elif types or func is not torch.Tensor.to:
                self._wide.pop(node, None)
        return result

    def _note_new_nodes(self) -> None:
        if self._tracer is None or not self._states:
            return
        while self._last.next.op != "root":
            self._last = self._last.next
            self._note(self._last, self._tracer.root)

    def _note(self, node: fx.Node, owner: nn.Module) -> None:
        if node.op == "get_attr":
            branch = getattr(owner, str(node.target), None)
            for inner in branch.graph.nodes if isinstance(branch, fx.GraphModule) else ():
                self._note(inner, branch)  # type: ignore[arg-type]
        elif isinstance(node.target, torch._ops.OpOverload):
            call = self._call_of(node, node.target._schema)
            label = _LABEL.format(len(self.calls))
            node.meta["stack_trace"] = (node.meta.get("stack_trace") or "") + label
            self.calls.append(call)
            output = call.ruling.output if call.ruling else None
            if (call.wide or output == "fp32") and output != "low" and _floats(node):
                widened_before = any(self._wide.get(each) for each in node.all_input_nodes)
                self._wide[node] = widened_before or _asks_for_fp32(node, call.ruling)
        elif node.target is operator.getitem and node.all_input_nodes[0] in self._wide:
            self._wide[node] = self._wide[node.all_input_nodes[0]]

    def _call_of(self, node: fx.Node, schema: Any) -> Call:
        policy, scope, dtype = self._place.policy, self._place.scope, _autocast_dtype(node)
        if policy is None or dtype == Dtype.fp32:
            return Call(schema.name, Dtype.fp32, as_policy(None), scope, None, wide=True)
        ruling = policy._native.decide(schema.name, dtype, scope, _arguments_of(node, schema))
        if ruling.op_class in {"follow", "mixed"} or schema.is_mutable:
            data_only = ruling.op_class == "mixed" or schema.is_mutable
            wide = self._follows_wide(node, data_only=data_only)
            wide |= _asks_for_fp32(node, ruling)
        else:
            wide = ruling.op_class == "fp32"
        return Call(schema.name, dtype, policy, scope, ruling, wide)

    def _follows_wide(self, node: fx.Node, *, data_only: bool) -> bool:
        inputs = [each for each in node.all_input_nodes if _floats(each)][
            : 1 if data_only else None
        ]
        # As in torch, tensors without dimensions count last.
        with_dimensions = [each for each in inputs if any(t.dim() for t in _floats(each))]
        return any(each in self._wide for each in with_dimensions or inputs)


def _call_in_fp32(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `func` as if every 16-bit type that it is given or would return were fp32."""
    if func is torch.Tensor.view:  # With a type, it reads the bits.
        return func(*args, **kwargs)
    if func in _CONVERSIONS and (func in _NARROWING or _names_16_bits(*args, *kwargs.values())):
        # A copy, as the cast would have made, since the model may go on to write to it.
        args = (torch.ops.aten.clone(args[0]), *args[1:])
        if func is not torch.Tensor.to:
            return args[0].float()
    args, kwargs = tree_map(_without_16_bits, (args, kwargs))
    if func in _CONVERSIONS and args[0].dtype == torch.float32:
        # It may return its input, whose other readers would then seem to read the conversion.
        args = (torch.ops.aten.alias(args[0]), *args[1:])
    return func(*args, **kwargs)


def _names_16_bits(*values: object) -> bool:
    """`Tensor.type` also takes `torch.HalfTensor`, or its name."""
    names = (str(value) for value in values if isinstance(value, torch.dtype | type | str))
    return any(re.search("float16|Half|BFloat16", name) for name in names)


def _without_16_bits(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float32 if value in NARROW else value
    return widened(value) if isinstance(value, torch.Tensor) else value


def _floats(node: fx.Node) -> list[torch.Tensor]:
    values = tree_leaves(node.meta.get("val"))
    return [t for t in values if isinstance(t, torch.Tensor) and t.dtype == torch.float32]


def _asks_for_fp32(node: fx.Node, ruling: _core.Ruling | None) -> bool:
    """As `softmax(x, dtype=torch.float32)` does. A new tensor's type is mostly another one's."""
    return ruling is not None and not ruling.fixed and _named(node).get("dtype") is torch.float32


def _autocast_dtype(node: fx.Node) -> Dtype:
    tensors = (t for each in (node, *node.all_input_nodes) for t in _floats(each))
    device = "cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"
    if not torch.is_autocast_enabled(device):
        return Dtype.fp32
    return _DTYPES.get(torch.get_autocast_dtype(device), Dtype.fp32)


def _named(node: Any) -> dict[str, Any]:
    schema = node.target._schema
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def _arguments_of(node: fx.Node, schema: Any) -> dict[str, Any]:
    arguments = comparable(_named(node))
    if schema.name.startswith("aten::") and arguments.get("reduction") in range(len(_REDUCTIONS)):
        arguments["reduction"] = _REDUCTIONS[arguments["reduction"]]
    return arguments


def comparable(values: dict[str, Any]) -> dict[str, Any]:
    """Those that a rule's `when` can be compared with."""
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, str | int | float)
        or (isinstance(value, list | tuple) and all(isinstance(v, int | float) for v in value))
    }
