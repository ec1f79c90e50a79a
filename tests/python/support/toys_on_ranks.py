"""A small model under each engine, and its run in one process of plain PyTorch."""

import contextlib
import dataclasses
import functools

import pytest
import torch
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import mezzo
import ranks
from toys import assert_identical, backward, mlp, relative_error, step

SGD = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
ADAM = functools.partial(torch.optim.AdamW, lr=1e-2)
NADAM = functools.partial(torch.optim.NAdam, lr=1e-2)  # Takes the general step.
SCALE = mezzo.LossScale(init_scale=1024, growth_interval=3)
OVERFLOW, STEPS, LIMIT = 2, 6, 0.5


class Net(nn.Module):
    """Of odd sizes, with a branch for only the first row of the global batch."""

    def __init__(self, seed=0):
        super().__init__()
        self.body, self.branch = mlp(seed, width=15), nn.Linear(8, 1)

    def forward(self, x, first):
        loss = (self.body(x) - x[:, :4].sin()).square().mean()
        return loss if first is None else loss + first * self.branch(x[:1]).square().sum()


def batch(seed):
    return torch.randn(12, 8, generator=torch.Generator().manual_seed(seed))


def local_loss(model, seed, unused=False):
    rank, count = distributed.get_rank(), distributed.get_world_size()
    first = count if rank == 0 else None if unused else 0
    return model(batch(seed).chunk(count)[rank].to(ranks.device()), first)


def reference(make):
    model, losses, norms = Net(), [], []
    optimizer = make(model.parameters())
    for index in (i for i in range(STEPS) if i != OVERFLOW):
        loss = (model(batch(2 * index), 1) + model(batch(2 * index + 1), 1)) / 2
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), LIMIT).item())
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), losses, norms


def build(kind, make=SGD, seed=None, ddp=None, **settings):
    settings = {"loss_scale": SCALE, "max_grad_norm": LIMIT} | settings
    if kind in {"fsdp", "meta", "hybrid"}:
        with torch.device("meta" if kind == "meta" else "cpu"):
            model = Net(seed or 0)  # fully_shard moves it to the ranks' device.
        names = ("replicas", "shards")
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=names) if kind == "hybrid" else None
        fully_shard(model.body, mesh=mesh)
        fully_shard(model, mesh=mesh)
        model, optimizer = mezzo.initialize(model, make(model.parameters()), **settings)
        return model.to_empty(device=ranks.device()) if kind == "meta" else model, optimizer
    model = Net(distributed.get_rank() if seed is None else seed).to(ranks.device())
    if kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer  # Importing it warns.

        make = functools.partial(
            ZeroRedundancyOptimizer, optimizer_class=make.func, **make.keywords
        )
    model, optimizer = mezzo.initialize(model, make(model.parameters()), **settings)
    return DistributedDataParallel(model, **ddp or {}), optimizer


def masters(model):
    state = mezzo.fp32_state_dict(getattr(model, "module", model))
    whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}
    return {name: value.cpu() for name, value in whole.items()}


def checkpoint(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


@contextlib.contextmanager
def no_sync(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def train(model, optimizer, indices):
    """Two micro-batches for each step. The overflow is in the first, on the last rank only."""
    losses, norms = [], []
    unused = getattr(model, "find_unused_parameters", False)
    for index in indices:
        overflows = index == OVERFLOW and distributed.get_rank() == distributed.get_world_size() - 1
        with model.no_sync() if hasattr(model, "no_sync") else no_sync(model):
            first = local_loss(model, 2 * index, unused) / 2
            backward(first * (torch.inf if overflows else 1), optimizer)
        if index == 1:
            mezzo.master_params(optimizer)  # Unscales between the passes.
        second = local_loss(model, 2 * index + 1, unused) / 2
        step(second, optimizer)
        assert mezzo.stats(optimizer).skipped == (index == OVERFLOW)
        distributed.all_reduce(total := (first + second).detach())
        if index != OVERFLOW:
            losses.append(total.item() / distributed.get_world_size())
            norms.append(mezzo.stats(optimizer).grad_norm)
    return losses, norms


def follows_one_process(kind, make=SGD, **settings):
    model, optimizer = build(kind, make, **settings)
    level = settings.get("opt_level", "O2")
    if level != "O3":
        assert_identical(masters(model), Net().state_dict())
    losses, norms = train(model, optimizer, range(STEPS))
    ranks.require_same_everywhere([masters(model), dataclasses.astuple(mezzo.stats(optimizer))])
    assert mezzo.stats(optimizer).loss_scale == 1024  # Halved once, and doubled once.
    weights, expected_losses, expected_norms = reference(make)
    rounding = 1e-5 if level == "O0" else 0.004 if settings.get("dtype") == "fp16" else 0.03
    assert losses == pytest.approx(expected_losses, rel=rounding)
    assert norms == pytest.approx(expected_norms, rel=rounding)
    flat = (torch.cat([v.flatten() for v in each.values()]) for each in (masters(model), weights))
    assert relative_error(*flat) < rounding
