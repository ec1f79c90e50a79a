"""DistributedDataParallel: which weights it reduces, and among which processes.

A wrapper is made around a model and leaves no trace in it. So mezzo hears of each from the class.
"""

import dataclasses
import functools
import gc
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mezzo._compat import marks, patching, table
from mezzo._config.settings import Settings
from mezzo._extension import NARROW, native
from mezzo._masters.weights import is_known, parameter_of, weights_of
from mezzo._parallel.ranks import PassCounter
from mezzo._parallel.strategy import Member, Strategy
from mezzo._pickles import public_in


@dataclasses.dataclass(eq=False)
class Replica(PassCounter):
    """What is known about one wrapper."""

    # Their ids, which hold while the wrapper lives.
    weights: set[int] = dataclasses.field(default_factory=set)
    optimizers: list[weakref.ref[Member]] = dataclasses.field(default_factory=list)


_replicas: weakref.WeakKeyDictionary[DistributedDataParallel, Replica] = weakref.WeakKeyDictionary()


class Ddp(Strategy):
    def install(self) -> None:
        patching.install(table.DDP, lambda: _WRAPPERS, _has_known_weights)
        _enrol_earlier_wrappers()

    def check_model(self, modules: dict[nn.Module, str], settings: Settings) -> None:
        self.install()
        new = [w for m in modules if "_mezzo" not in vars(m) for w in m.parameters(recurse=False)]
        trained = (weight for weight in new if weight.requires_grad)
        changed = [w for w in trained if settings.narrows_weights or w.dtype in NARROW]
        _require_unwrapped(changed, "call initialize first, then wrap the model")
        for wrapper in _wrappers_of(new):
            _require_supported(wrapper)

    def check_restoring(self, modules: list[nn.Module]) -> None:
        weights = (w for module in modules for w in module.parameters(recurse=False))
        changed = [w for w in weights if w.requires_grad and w.dtype in NARROW]
        _require_unwrapped(changed, "delete the wrapper, and restore the model that was in it")

    def attach_optimizer(self, optimizer: Optimizer) -> None:
        _watch_wrappers(weights_of(optimizer))

    def join(self, member: Member) -> None:
        for wrapper, replica in _wrappers_of(member.weights).items():
            _serve(wrapper, member)
            member.ranks.add_group_after_passes(replica, wrapper.process_group, wrapper.device)


def _wrappers_of(weights: Iterable[torch.Tensor]) -> dict[DistributedDataParallel, Replica]:
    ids = set(map(id, weights)) if _replicas else set()
    return {wrapper: replica for wrapper, replica in _replicas.items() if ids & replica.weights}


def _require_unwrapped(weights: list[nn.Parameter], cure: str) -> None:
    """For weights that are about to change their type."""
    if _wrappers_of(weights):
        gc.collect()  # A wrapper that nothing refers to does no harm.
    if _wrappers_of(weights):
        raise ValueError(
            f"the model is in a DistributedDataParallel, which stops reducing gradients when its "
            f"weights change type; {cure}"
        )


def _watch_wrappers(weights: Iterable[torch.Tensor]) -> None:
    for wrapper in _wrappers_of(weights):
        if count_pass not in wrapper._forward_pre_hooks.values():
            wrapper.register_forward_pre_hook(count_pass)


def _require_supported(wrapper: DistributedDataParallel) -> None:
    patching.require(table.DDP)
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


@public_in("mezzo.pickling")
@marks.breaks_graph
def count_pass(wrapper: DistributedDataParallel, args: object) -> None:
    """A pickled wrapper names this hook. Under `join`, some processes have stopped stepping."""
    if torch.is_grad_enabled() and not wrapper._join_config.enable:
        _replicas[wrapper].passes += 1


def _serve(wrapper: DistributedDataParallel, state: Member) -> None:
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
    _replicas[wrapper] = Replica(weights=set(map(id, weights)))
    if any(map(is_known, weights)):
        _require_supported(wrapper)
        _watch_wrappers(weights)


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


@functools.cache
def _enrol_earlier_wrappers() -> None:
    """Wrappers that were made before the patch can be found only among all of Python's objects.

    No reference leads from a model or a weight to its wrapper. Nor can this wait for a wrapper's
    first forward pass, because `initialize` has to refuse the model before it changes any weight.
    """
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    for each in gc.get_objects():
        if issubclass(type(each), DistributedDataParallel) and "reducer" in vars(each):
            _enrol(each)


def _has_known_weights(*arguments: object) -> bool:
    modules = (each for each in arguments if isinstance(each, nn.Module))
    return any(is_known(weight) for module in modules for weight in module.parameters())


def _then(sequel: Callable[[DistributedDataParallel], None]) -> patching.Wrapper:
    def both(original: Any, wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        sequel(wrapper)

    return both


def _sync_with_masters(
    original: Any,
    module: nn.Module,
    process_group: Any,
    broadcast_bucket_size: int,
    src: int,
    params_and_buffers_to_ignore: Container[str],
    broadcast_buffers: bool = True,
) -> None:
    """A wrapper's broadcast of a model, after which the masters would differ."""
    ignored = params_and_buffers_to_ignore
    original(module, process_group, broadcast_bucket_size, src, ignored, broadcast_buffers)
    parameters = [
        parameter_of(weight, exact=True)
        for name, weight in module.named_parameters()
        if name not in ignored and weight.dtype in NARROW and is_known(weight)
    ]
    if not parameters:
        return
    has_master = [parameter.master_storage() is not None for parameter in parameters]
    counts = torch.tensor(has_master, dtype=torch.int32, device=parameters[0].weight.device)
    distributed.all_reduce(counts, group=process_group)
    for parameter, count in zip(parameters, counts.tolist(), strict=True):
        if count:
            values = parameter.value().contiguous()
            distributed.broadcast(values, group=process_group, group_src=src)
            parameter.load(values)


_WRAPPERS: dict[str, patching.Wrapper] = {
    "_sync_module_states": _sync_with_masters,
    "_ddp_init_helper": _then(_enrol),
    "_sync_final_model": _then(_share_scales),
}
