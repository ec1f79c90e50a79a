"""Spares a model of transformers its logits, in a pass of which only the loss is used.

Its output layer returns a stand-in, which follows the reshaping that models do before their loss.
If that reaches `cross_entropy`, the layer and the loss run in chunks. Any other use computes the
real logits first, so a model that scales or caps them works as it always does.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mezzo._extension import native
from mezzo._fused.causal_loss import is_stock
from mezzo._fused.linear_loss import Loss, is_ordinary, linear_loss, type_of_logits
from mezzo._modules.state import module_state

_Result = TypeVar("_Result")

_FACTS = ("shape", "ndim", "dtype", "device")
_DESCRIBING = (Tensor.size, Tensor.dim, *(getattr(Tensor, name).__get__ for name in _FACTS))
_RESHAPING = (Tensor.float, Tensor.contiguous, Tensor.view, Tensor.reshape, Tensor.flatten)
_LOSS_ARGUMENTS = inspect.signature(F.cross_entropy)


@dataclasses.dataclass
class _LayerCall:
    rows: Tensor
    weight: Tensor
    bias: Tensor | None
    region: native.ThreadState
    logits: Tensor | None = None

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """In the layer's own scope."""
        outer = self.region.resume()
        try:
            return F.linear(rows, weight, bias)
        finally:
            outer.restore()

    def compute(self) -> Tensor:
        if self.logits is None:
            self.logits = self.linear(self.rows, self.weight, self.bias)
        return self.logits


class _PendingLogits(Tensor):
    """Has the shape and the type of the logits, and no memory."""

    call: _LayerCall
    rows: Tensor  # The layer's input, with the leading dimensions of these logits.
    compute: Callable[[], Tensor]

    @classmethod
    def of(
        cls, call: _LayerCall, rows: Tensor, dtype: torch.dtype, compute: Callable[[], Tensor]
    ) -> Tensor:
        memory = torch.empty((), dtype=dtype, device=rows.device)
        logits = memory.expand(*rows.shape[:-1], len(call.weight)).as_subclass(cls)
        logits.call, logits.rows = call, rows
        logits.compute = functools.cache(torch.enable_grad()(compute))
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIBING:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        first = args[0] if args else None
        if isinstance(first, cls) and first.call.logits is None and torch.is_grad_enabled():
            is_loss = func is F.cross_entropy
            result = _loss_of(*args, **kwargs) if is_loss else _follow(func, *args, **kwargs)
            if result is not None:
                return result
        args, kwargs = tree_map_only(cls, lambda logits: logits.compute(), (args, kwargs))
        return func(*args, **kwargs)


def _follow(func: Any, logits: _PendingLogits, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """None unless `func` keeps each row of the logits whole."""
    rows, width = logits.rows, logits.rows.shape[-1]
    is_slicing = func is Tensor.__getitem__ and _are_slices(args[0])
    if not is_slicing and func not in _RESHAPING:
        return None
    like = func(torch.empty(logits.shape, dtype=logits.dtype, device="meta"), *args, **kwargs)
    if like.shape[-1] != logits.shape[-1] or like.dtype not in (logits.dtype, torch.float32):
        return None
    rows = rows[args[0]] if is_slicing else rows.reshape(*like.shape[:-1], width)
    if rows.shape[-1] != width:
        return None
    return _PendingLogits.of(
        logits.call, rows, like.dtype, lambda: func(logits.compute(), *args, **kwargs)
    )


def _are_slices(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is Ellipsis or isinstance(part, slice) for part in parts)


def _loss_of(logits: _PendingLogits, /, *args: Any, **kwargs: Any) -> Tensor | None:
    given = _LOSS_ARGUMENTS.bind(logits, *args, **kwargs).arguments
    given = {name: value for name, value in given.items() if value is not None and name != "input"}
    if given.keys() & {"size_average", "reduce"}:
        return None
    call, loss = logits.call, Loss(**given)
    operands = (logits.rows, call.weight, call.bias, loss)
    return linear_loss(*operands, call.linear) if is_ordinary(*operands) else None


def _defer(layer: nn.Linear, rows: Tensor) -> Tensor:
    call = _LayerCall(rows, layer.weight, layer.bias, native.ThreadState.capture())
    if not (torch.is_grad_enabled() and native.runs_in_16_bits() and native.is_plain(rows)):
        return call.compute()
    return _PendingLogits.of(call, rows, type_of_logits(rows, call.weight, F.linear), call.compute)


def _drop_logits(_: nn.Module, __: object, output: Any) -> Any:
    return tree_map_only(_PendingLogits, lambda _: None, output)


def _output_layer(model: nn.Module) -> nn.Linear | None:
    """Only transformers' own code may meet the stand-in: others' may hand it to a kernel."""
    is_adapted = isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))
    base: Any = model.get_base_model() if is_adapted else model  # type: ignore[operator]
    if not type(base).forward.__module__.startswith("transformers.models."):
        return None
    layer = base.get_output_embeddings()
    own_loss = vars(base).get("_loss_function")
    if type(layer) is not nn.Linear or not (own_loss is None or is_stock(own_loss)):
        return None
    path = next(name for name, module in model.named_modules() if module is layer).split(".")
    callers = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    has_global_hooks = nn.modules.module._has_any_global_hook()
    return layer if all(map(_runs_own_code, callers)) and not has_global_hooks else None


def _runs_own_code(module: nn.Module) -> bool:
    state = module_state(module)
    has_hooks = module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
    is_theirs = type(module).forward.__module__.startswith(("transformers.", "peft.", "torch.nn."))
    return state is not None and state.has_own_forward() and is_theirs and not has_hooks


def without_logits(model: nn.Module, run: Callable[[], _Result]) -> _Result:
    """While `run` lasts, `model` may return None for its logits."""
    layer = _output_layer(model)
    if layer is None or (state := module_state(layer)) is None:
        return run()
    hook = model.register_forward_hook(_drop_logits)
    try:
        state.stand_in = _defer
        return run()
    finally:
        state.stand_in = None
        hook.remove()
