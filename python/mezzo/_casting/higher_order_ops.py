"""Lets `torch.cond` and its like pass a region's dispatch key. See Note [The region's own key].

They have a dispatcher of their own in Python, which refuses any key that it has not been told of.
"""

import functools
from typing import Any

import torch

from mezzo._compat import patching, table


@functools.cache
def install() -> None:
    if patching.missing_name(table.HIGHER_ORDER_OPS):
        return
    ops: Any = torch._ops
    key = ops.DispatchKey.AutocastIPU
    ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for op in list(ops._higher_order_ops.values()):
        op.fallthrough(key)
