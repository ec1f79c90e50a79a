"""Changes a model in place for a while, as export and diagnose do.

A copy would not serve, because its hooks and closures would still reach the original.
"""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from mezzo._casting.roots import inner_module
from mezzo._extension import NARROW
from mezzo._modules.attaching import detach_module
from mezzo._parallel.fsdp import is_sharded_model
from mezzo._snapshot import CONTAINERS, Snapshot


def require_whole(model: nn.Module, job: str) -> None:
    if is_sharded_model(model):
        raise ValueError(
            f"{job} needs the whole model in one process, but this one is sharded by fully_shard; "
            f"load its checkpoint into a plain model first"
        )


def widened(values: Any) -> Any:
    """`values` with fp32 copies in place of its 16-bit tensors."""
    return tree_map_only(torch.Tensor, lambda t: t.float() if t.dtype in NARROW else t, values)


@contextlib.contextmanager
def restoring(holders: Iterable[object]) -> Iterator[None]:
    """Puts back the attributes of each holder, and the contents of the containers among them."""
    snapshot = Snapshot(holders)
    try:
        yield
    finally:
        snapshot.put_back()


def make_plain(module: nn.Module, copies: dict[int, torch.Tensor]) -> None:
    """Undoes mezzo's patches, and puts in `copies`, which go by the `id` of their originals."""
    detach_module(module)
    vars(module).pop("_compiled_call_impl", None)
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = inner_module(child)
    # Beside `_parameters` and `_buffers`, this reaches an RNN's list of its weights.
    for container in (vars(module), *vars(module).values()):
        if type(container) not in CONTAINERS or isinstance(container, set | collections.deque):
            continue
        for key, value in enumerate(container) if type(container) is list else container.items():
            if isinstance(value, torch.Tensor):
                container[key] = copies[id(value)] if id(value) in copies else widened(value)
