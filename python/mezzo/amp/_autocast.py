"""Makes a block under `torch.autocast` a region of mezzo's.

The class stays torch's, because Dynamo, export and scripts know it by its identity. Inside a region
it only has to set torch's flags, which the region follows.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.amp import custom_fwd as custom_fwd

from mezzo import _regions
from mezzo._casting.ambient import ambient, is_recorded
from mezzo._compat import marks, patching, table
from mezzo._config.dtypes import parse_16_bit_dtype
from mezzo._config.policy import Policy, with_rules
from mezzo._core import Dtype
from mezzo._extension import NARROW, TORCH_DTYPES, native
from mezzo._pickles import public_in
from mezzo.amp import _models

_DEVICES = ("cpu", "cuda")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.entries: list[tuple[object, contextlib.ExitStack | None]] = []


_thread = _Thread()


def as_in_torch(policy: Policy) -> Policy:
    """On a CPU, torch's autocast runs this loss in fp32, and scripts count on that."""
    op = "aten::binary_cross_entropy"
    if any(policy.explain(op, each) != Policy().explain(op, each) for each in ("bf16", "fp16")):
        return policy
    return with_rules(policy, [{"op": op, "class": "fp32"}], before_scoped=True)


_BUILT_IN = as_in_torch(Policy())


def _has_region() -> bool:
    """One in which a backward pass was started does not hold for that pass."""
    return native.current_region() is not None and not native.in_backward()


def _enter_on(device: str, dtype: Dtype, policy: Policy, exits: contextlib.ExitStack) -> None:
    (other,) = set(_DEVICES) - {device}
    is_on, its_type = torch.is_autocast_enabled(other), torch.get_autocast_dtype(other)
    _models.enter_region(dtype, policy, exits)
    torch.set_autocast_enabled(other, is_on)
    torch.set_autocast_dtype(other, its_type)


def _require_served(device: str) -> None:
    if device not in _DEVICES:
        raise RuntimeError(
            f'mezzo.amp serves autocast on "cpu" and "cuda", but not on "{device}"; run this '
            f"script without it"
        )


@marks.starts_no_graph
def _enter(original: Any, context: Any) -> Any:
    narrows = context._enabled and context.fast_dtype in NARROW
    if ambient.policy is None or not narrows or is_recorded():
        original(context)
        _thread.entries.append((context, None))
        return context
    _require_served(context.device)
    dtype = ambient.dtype or parse_16_bit_dtype(context.fast_dtype)
    if _has_region():
        original(context)
        if native.current_model() == 0:
            torch.set_autocast_dtype(context.device, TORCH_DTYPES[dtype])
        _thread.entries.append((context, None))
        return context
    # A recomputation and the threads of DataParallel only repeat a region that `--dtype` has made.
    ambient.has_autocast |= not (native.in_backward() or _models.has_own_region())
    with contextlib.ExitStack() as exits:
        _enter_on(context.device, dtype, ambient.policy, exits)
        _thread.entries.append((context, exits.pop_all()))
    return context


@marks.starts_no_graph
def _exit(original: Any, context: Any, *exception: object) -> Any:
    entries = _thread.entries
    # A generator may leave its block out of turn, and a block may be older than the patch.
    places = [place for place, (each, _) in enumerate(entries) if each is context]
    exits = entries.pop(places[-1])[1] if places else None
    return original(context, *exception) if exits is None else exits.close()


def install() -> None:
    patching.require(table.AMP)
    patching.install(table.AMP, lambda: {"__enter__": _enter, "__exit__": _exit}, lambda *_: True)


class _RegionOnDevice(_regions.autocast):
    @marks.starts_no_graph
    def __init__(self, device: str, dtype: str) -> None:
        super().__init__(dtype, _BUILT_IN)
        self._device = device

    def _enter(self, exits: contextlib.ExitStack) -> None:
        dtype = getattr(Dtype, self._dtype)
        if _has_region() or is_recorded() or ambient.policy is not None:
            exits.enter_context(torch.autocast(self._device, TORCH_DTYPES[dtype]))
        else:
            _enter_on(self._device, dtype, self._policy, exits)


@marks.constant
def _type_of_region(device: str, dtype: torch.dtype | None, enabled: bool) -> str | None:
    """None where `torch.autocast` will do. It checks the arguments, and chooses the default."""
    context: Any = torch.autocast(device, dtype, enabled)
    if ambient.policy is not None or not context._enabled or context.fast_dtype not in NARROW:
        return None
    _require_served(device)
    _models.install()
    # Elsewhere the block may be entered long after it is made, and looks for a region then.
    in_graph = _has_region() and torch._guards.CompileContext.try_get() is not None
    return None if in_graph else parse_16_bit_dtype(context.fast_dtype).name


@public_in("mezzo.amp")
@marks.passes_through
def autocast(
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> Any:
    """Gives a context manager and decorator that does the work of `torch.autocast`, on mezzo.

    Args:
        device_type: "cpu" or "cuda". Ops on the other device are left alone.
        dtype: `torch.bfloat16` or `torch.float16`. By default torch's choice for the device.
        enabled: False turns the casts off, also inside another such block.
        cache_enabled: Has no effect, since mezzo never keeps a stale cast of a weight.

    Example:
        with amp.autocast("cpu", torch.bfloat16):
            loss = model(batch).square().mean()
    """
    name = _type_of_region(device_type, dtype, enabled)
    if name is None:
        return torch.autocast(device_type, dtype, enabled, cache_enabled)
    return _RegionOnDevice(device_type, name)


@public_in("mezzo.amp")
def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """Makes the `backward` of an autograd function cast as its `forward` did under `custom_fwd`.

    Example:
        @staticmethod
        @amp.custom_bwd(device_type="cpu")
        def backward(ctx, gradient): ...
    """
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def in_region(context: Any, *gradients: Any) -> Any:
        with autocast(device_type, context._dtype, context._fwd_used_autocast):
            return bwd(context, *gradients)

    return in_region
