"""Finds the graphs that write to a weight with a master, which compiled kernels know nothing of."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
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
    return bool(memory) and any(_memory_of(target) in memory for target in written)


def _targets_of(node: torch.fx.Node) -> list[torch.fx.Node]:
    if not node.op.startswith("call_"):
        return []
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    targets = [
        node.args[:1] if in_place or node.target in _OPERATORS else (),
        node.kwargs.get("out"),
    ]
    return [target for target in tree_leaves(targets) if isinstance(target, torch.fx.Node)]


def _memory_of(node: torch.fx.Node) -> int | None:
    value = node.meta.get("example_value")
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value.untyped_storage()._cdata if value is not None and is_dense else None
