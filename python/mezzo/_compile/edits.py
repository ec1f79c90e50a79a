"""Finds the graphs that edit a weight with a master, which compiled kernels know nothing of."""

import operator
from collections.abc import Sequence, Set
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

from mezzo._extension import native

_OPERATORS = {operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.setitem}


def edits_masters(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> bool:
    placeholders = graph.graph.find_nodes(op="placeholder")
    weights = {
        node
        for node, value in zip(placeholders, inputs, strict=False)
        if isinstance(value, torch.Tensor) and native.has_master(value)
    }
    memory = {_memory_of(node) for node in weights} - {None}
    written = (target for node in graph.graph.nodes for target in _targets_of(node))
    return bool(memory) and (
        any(_memory_of(target) in memory for target in written)
        or any(_is_average(node, memory) for node in graph.graph.output_node().all_input_nodes)
    )


def _is_average(node: torch.fx.Node, weights: Set[int | None]) -> bool:
    """Whether it may be a weight's next value. See Note [Averages that autograd records]."""

    def has_weight(each: torch.fx.Node) -> bool:
        operands = (_value_of(x) for x in each.all_input_nodes if _memory_of(x) in weights)
        return any(_are_alike(operand, _value_of(node)) for operand in operands)

    def is_term(each: torch.fx.Node) -> bool:
        if _name_of(each) != "mul":
            return _name_of(each) == "sub" and has_weight(each)
        tensors = [x for x in each.all_input_nodes if getattr(_value_of(x), "ndim", 0) > 0]
        return len(tensors) == 1 and (has_weight(each) or is_term(tensors[0]))

    if _name_of(node) == "lerp":
        return has_weight(node)
    return _name_of(node) in {"add", "sub"} and any(map(is_term, node.all_input_nodes))


def _are_alike(first: Any, second: Any) -> bool:
    return (
        isinstance(second, torch.Tensor)
        and first.dtype == second.dtype
        and statically_known_true(sym_eq(first.shape, second.shape))
    )


def _name_of(node: torch.fx.Node) -> str:
    if not node.op.startswith("call_"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _value_of(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def _targets_of(node: torch.fx.Node) -> list[torch.fx.Node]:
    name = _name_of(node)
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    targets = [
        node.args[:1] if in_place or node.target in _OPERATORS else (),
        node.kwargs.get("out"),
    ]
    return [target for target in tree_leaves(targets) if isinstance(target, torch.fx.Node)]


def _memory_of(node: torch.fx.Node) -> int | None:
    value = _value_of(node)
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value.untyped_storage()._cdata if value is not None and is_dense else None
