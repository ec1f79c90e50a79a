"""DistributedDataParallel: which weights it reduces, and among which processes.

A wrapper is made around a model and leaves no trace in it. So mezzo hears of each from the class.
"""

import dataclasses
import functools
import gc
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import distributed, nn
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel

from mezzo._extension import NARROW, native
from mezzo._masters import weights as _weights

if TYPE_CHECKING:
    from mezzo._optim.state import OptimizerState


@dataclasses.dataclass(eq=False)
class Replica:
    """What is known about one wrapper."""

    weights: set[int]  # Their ids, which hold while the wrapper lives.
    passes: int = 0  # The forward passes that every process is known to have made.
    optimizers: "list[weakref.ref[OptimizerState]]" = dataclasses.field(default_factory=list)


_replicas: weakref.WeakKeyDictionary[DistributedDataParallel, Replica] = weakref.WeakKeyDictionary()


def wrappers_of(weights: Iterable[torch.Tensor]) -> dict[DistributedDataParallel, Replica]:
    ids = set(map(id, weights)) if _replicas else set()
    return {wrapper: replica for wrapper, replica in _replicas.items() if ids & replica.weights}


def require_unwrapped(weights: list[nn.Parameter]) -> None:
    """For weights that are about to change their type."""
    if wrappers_of(weights):
        gc.collect()  # A wrapper that nothing refers to does no harm.
    if wrappers_of(weights):
        raise ValueError(
            "the model is in a DistributedDataParallel, which stops reducing gradients when its "
            "weights change type; call initialize first, then wrap the model"
        )


def watch_wrappers(weights: Iterable[torch.Tensor]) -> None:
    for wrapper in wrappers_of(weights):
        if count_pass not in wrapper._forward_pre_hooks.values():
            wrapper.register_forward_pre_hook(count_pass)


def require_supported(wrapper: DistributedDataParallel) -> None:
    if wrapper.mixed_precision is not None:
        raise ValueError(
            "mezzo cannot serve DistributedDataParallel(mixed_precision=...), which casts the "
            "weights itself; leave that argument out"
        )
    if wrapper._use_python_reducer and any(w.dtype in NARROW for w in wrapper.parameters()):
        raise ValueError(
            'mezzo cannot serve optimize_ddp="python_reducer" on 16-bit weights, whose sums of '
            'gradients it would miss; use the default reducer, or pass opt_level="O1"'
        )


@_disable_dynamo
def count_pass(wrapper: DistributedDataParallel, args: object) -> None:
    """A pickled wrapper names this hook. Under `join`, some processes have stopped stepping."""
    if torch.is_grad_enabled() and not wrapper._join_config.enable:
        _replicas[wrapper].passes += 1


def serve(wrapper: DistributedDataParallel, state: "OptimizerState") -> None:
    """Tells a wrapper and an optimizer that has some of its weights of each other."""
    replica = _replicas[wrapper]
    for weight, parameter in zip(state.weights, state.parameters, strict=True):
        parameter.reduced |= id(weight) in replica.weights
    if weakref.ref(state) not in replica.optimizers:
        replica.optimizers.append(weakref.ref(state))
    if state.settings.grad_dtype == "fp32" and not getattr(wrapper, "_comm_hooks", True):
        wrapper.register_comm_hook(wrapper.process_group, _average_in_fp32)


def _average_in_fp32(group, bucket):  # type: ignore[no-untyped-def]
    """Without annotations, because torch compares them with its own."""
    gradients = bucket.buffer()
    wide = gradients.to(torch.promote_types(gradients.dtype, torch.float32)).div_(group.size())
    work = distributed.all_reduce(wide, group=group, async_op=True)
    return work.get_future().then(lambda future: future.value()[0].to(gradients.dtype))


def _enrol(wrapper: DistributedDataParallel) -> None:
    weights = list(wrapper.module.parameters())
    _replicas[wrapper] = Replica(set(map(id, weights)))
    if any(map(_weights.is_known, weights)):
        require_supported(wrapper)
        watch_wrappers(weights)


def _share_scales(wrapper: DistributedDataParallel) -> None:
    """When `join` ends, everyone takes the weights of the process that has stepped longest."""
    states = [reference() for reference in _replicas[wrapper].optimizers]
    if not any(states):
        return
    stored = [None if state is None else state.control.state() for state in states]
    source = wrapper._authoritative_rank
    distributed.broadcast_object_list(
        stored, group=wrapper.process_group, group_src=source, device=wrapper.device
    )
    for state, values in zip(states, stored, strict=True):
        if state is not None and values is not None:
            state.control.restore(native.ControlState(values))


def _follow(method: str, sequel: Callable[[DistributedDataParallel], None]) -> None:
    original = getattr(DistributedDataParallel, method)

    @functools.wraps(original)
    def both(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        sequel(wrapper)

    setattr(DistributedDataParallel, method, both)


def _install() -> None:
    _follow("_ddp_init_helper", _enrol)
    _follow("_sync_final_model", _share_scales)
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    # This module is imported at the first use of `initialize`, which wrappers may have preceded.
    for each in gc.get_objects():
        if issubclass(type(each), DistributedDataParallel) and "reducer" in vars(each):
            _enrol(each)


_install()
