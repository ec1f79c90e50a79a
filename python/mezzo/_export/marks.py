"""Carries what training does with each op over to the ONNX nodes that came from it.

The converter cannot see regions or ATen ops, and would match a module's scope against tensors that
happen to have its name. So it is given the built-in policy, and a node that needs another class
has that at the end of its name, as in `node_linear/as_fp32`, where a scope rule finds it.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from mezzo._config.policy import Policy, as_policy
from mezzo._core import Dtype, Ruling
from mezzo._export.recorder import LABEL_PATTERN, Call, comparable

_STACK_TRACE = "pkg.torch.onnx.stack_trace"
# One key for each call, so that a fused node inherits those of all its parts.
_ORIGIN = "mezzo.call."

_Treatment = tuple[str, str | None]  # A class and an output.
_FP32: _Treatment = ("fp32", None)
_CLASSES = ("follow", "mixed", "low", "fp32")


def policy_for_marks(policy: Policy) -> Policy:
    rules = [
        {"scope": f"*/{_mark((op_class, output))}", "class": op_class, "output": output}
        for op_class in _CLASSES
        for output in (None, "low", "fp32")
    ]
    return Policy(rules=rules, unknown=policy._native.on_unknown)


def note_origins(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        trace = node.metadata_props.get(_STACK_TRACE, "")
        for index in LABEL_PATTERN.findall(trace):
            node.metadata_props[_ORIGIN + index] = index
            node.metadata_props[_STACK_TRACE] = LABEL_PATTERN.sub("", trace)


def mark_nodes(model: ir.Model, calls: Sequence[Call], dtype: Dtype) -> None:
    """Takes away what `note_origins` has left, and marks the nodes for a file of type `dtype`."""
    _check(calls, dtype)
    for node in model.graph.all_nodes():
        keys = [key for key in node.metadata_props if key.startswith(_ORIGIN)]
        origins = [calls[int(node.metadata_props.pop(key))] for key in keys]
        if dtype == Dtype.fp32 or not origins:
            continue
        usual = _built_in(_op_of(node), dtype)
        # A convolution that has absorbed its norm is still run as the convolution.
        products = [call for call in origins if _built_in(call.op, dtype).op_class == "low"]
        treatments = [_treatment(node, call, usual, dtype) for call in products or origins]
        stated = [treatment for treatment in treatments if treatment is not None]
        if not stated or usual.fixed:
            continue
        treatment = max(stated, key=lambda each: _CLASSES.index(each[0]))
        if usual.unknown or treatment != (usual.op_class, None):
            node.name = f"{node.name}/{_mark(treatment)}"


def _check(calls: Sequence[Call], dtype: Dtype) -> None:
    for call in calls:
        if call.ruling is not None and call.ruling.op_class == "banned":
            raise ValueError(
                f"{call.op} is banned in {call.dtype.name}, because {call.ruling.reason}; "
                f"run it in an fp32 region, or export with casts=False"
            )
    for other in {call.dtype for call in calls} - {dtype, Dtype.fp32}:
        warnings.warn(
            f"the file's 16-bit type is {dtype.name}, so what the model runs in {other.name} is "
            f"exported in fp32",
            stacklevel=5,
        )


def _treatment(node: ir.Node, call: Call, usual: Ruling, dtype: Dtype) -> _Treatment | None:
    """None leaves the node to the built-in policy."""
    if call.ruling is None or call.dtype != dtype:
        return _FP32
    own = call.policy._native.decide(_op_of(node), dtype, call.scope, _attributes_of(node))
    if own.onnx_only and own.op_class == "banned":
        raise ValueError(
            f"{call.op} becomes {_op_of(node)}, which is banned because {own.reason}; "
            f"replace it, or give it another class"
        )
    if own.onnx_only:
        return own.op_class, own.output
    if call.ruling.fixed:
        return None
    if call.wide:
        return "fp32", "low" if call.ruling.output == "low" else None
    # Around a product are its transposes, biases and masks, which find their own type.
    is_accessory = _built_in(call.op, dtype).op_class == "low" and usual.op_class != "low"
    if call.ruling.stated and not call.ruling.unknown and not is_accessory:
        return call.ruling.op_class, call.ruling.output
    return None


def _mark(treatment: _Treatment) -> str:
    op_class, output = treatment
    return f"as_{op_class}" + (f"_to_{output}" if output else "")


def _built_in(op: str, dtype: Dtype) -> Ruling:
    return as_policy(None)._native.decide(op, dtype, "", {})


def _op_of(node: ir.Node) -> str:
    return f"{node.domain or 'onnx'}::{node.op_type}"


def _attributes_of(node: ir.Node) -> dict[str, Any]:
    values = {}
    if node.version is not None and onnx.defs.has(node.op_type, node.version, node.domain):
        schema = onnx.defs.get_schema(node.op_type, node.version, node.domain)
        defaults = (attribute.default_value for attribute in schema.attributes.values())
        values = {d.name: ir.serde.deserialize_attribute(d).value for d in defaults if d.type}
    values |= {name: attribute.value for name, attribute in node.attributes.items()}
    # A policy says 0.01, and an attribute holds the float32 next to that.
    return {
        name: float(str(np.float32(value))) if isinstance(value, float) else value
        for name, value in comparable(values).items()
    }
