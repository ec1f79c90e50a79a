"""`ZeroRedundancyOptimizer`: each process updates some of the weights, and sends them around."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed
from torch.optim import Optimizer

from mezzo._compat import patching, table
from mezzo._config.settings import Settings
from mezzo._extension import NARROW
from mezzo._parallel.strategy import Member, Strategy


class Zero(Strategy):
    def check_optimizer(self, optimizer: Optimizer, settings: Settings) -> None:
        if _is_zero(optimizer):
            patching.require(table.ZERO)
            _require_supported(optimizer, settings)

    def local_optimizer(self, optimizer: Optimizer) -> Optimizer:
        local: Optimizer = vars(optimizer)["optim"] if _is_zero(optimizer) else optimizer
        return local

    def join(self, member: Member) -> None:
        if _is_zero(member.optimizer):
            group = vars(member.optimizer)["process_group"]
            member.ranks.add_group(group, member.weights[0].device)

    def around_step(self, member: Member) -> contextlib.AbstractContextManager[None] | None:
        return _stepping(member) if _is_zero(member.optimizer) else None


def _is_zero(optimizer: Optimizer) -> bool:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return isinstance(optimizer, getattr(module, "ZeroRedundancyOptimizer", ()))


def _require_supported(zero: Any, settings: Settings) -> None:
    if zero._overlap_with_ddp:
        raise ValueError(
            "mezzo cannot serve ZeroRedundancyOptimizer(overlap_with_ddp=True), which steps during "
            "backward, before an overflow is known; leave that argument out"
        )
    if zero.parameters_as_bucket_view and settings.narrows_weights:
        raise ValueError(
            f"mezzo cannot serve ZeroRedundancyOptimizer(parameters_as_bucket_view=True) at "
            f"{settings.opt_level}, where the weights differ in type; leave that argument out"
        )


@contextlib.contextmanager
def _stepping(state: Member) -> Iterator[None]:
    """What its own `step` does around that of the inner optimizer. The masters are sent too."""
    from torch.distributed.algorithms.join import Join

    zero: Any = state.optimizer
    Join.notify_join_context(zero)
    if (trainable := zero._get_is_trainable_mask()) != zero._is_trainable_mask:
        zero._build_param_buckets()
        zero._is_trainable_mask = trainable
    zero._sync_param_groups(zero.param_groups, zero.optim.param_groups)
    yield
    zero._sync_param_groups(zero.optim.param_groups, zero.param_groups)
    if not state.control.stats().skipped:
        zero._sync_params()
        _send_masters(zero, state)


def _send_masters(zero: Any, state: Member) -> None:
    transfers = []
    for weight, parameter in zip(state.weights, state.parameters, strict=True):
        has_master = state.settings.exact and weight.dtype in NARROW and weight.requires_grad
        if has_master and parameter.master_storage() is None:
            parameter.load(parameter.value())  # A weight that was born in 16 bits gets a master.
        if has_master and (storage := parameter.master_storage()) is not None:
            # As bytes, because no back end knows int16.
            raw = storage.as_strided((storage.numel(),), (1,)).view(torch.uint8)
            owner, group = zero._param_to_rank[weight], zero.process_group
            transfers.append(
                distributed.broadcast(raw, group=group, group_src=owner, async_op=True)
            )
    for transfer in transfers:
        transfer.wait()
