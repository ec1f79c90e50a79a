"""Muon's products run on mezzo's kernels where PyTorch has no fast ones for bf16."""

import pytest
import torch
from torch import optim

import mezzo
from apart import apart
from mezzo import amp
from mezzo._extension import native
from toys import backward, loss_of, mlp, relative_error, true_gradients


class OwnMuon(optim.Optimizer):
    """As projects carry it: no subclass of torch's, and with a closure of its own."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for weight in self.param_groups[0]["params"]:
            x = weight.grad.bfloat16()
            x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
            for _ in range(3):
                x = 1.5 * x - 0.5 * (x @ x.mT) @ x
            weight.add_(x, alpha=-self.param_groups[0]["lr"])
        return loss


def optimizers_of(model, kind):
    matrices = [weight for weight in model.parameters() if weight.dim() == 2]
    others = [weight for weight in model.parameters() if weight.dim() != 2]
    return [kind(matrices, lr=0.02), optim.AdamW(others, lr=0.01)]


def flat(weights):
    return torch.cat([weight.detach().flatten() for weight in weights])


@pytest.mark.usefixtures("widened")
@pytest.mark.parametrize("kind", [optim.Muon, OwnMuon])
def test_muon_beside_adamw_steps_as_in_pytorch_on_mezzos_kernels(kind, dtype):
    model, twin = mlp(width=64), mlp(width=64)
    ours, theirs = optimizers_of(model, kind), optimizers_of(twin, kind)
    mezzo.initialize(model, ours, dtype=dtype, loss_scale=256)
    for seed in range(3):
        backward(loss_of(model, seed), ours)
        for optimizer, oracle in zip(ours, theirs, strict=True):
            weights = oracle.param_groups[0]["params"]
            for weight, gradient in zip(weights, true_gradients(optimizer), strict=True):
                weight.grad = gradient
            oracle.step()
        with torch.profiler.profile() as profile:
            for optimizer in ours:
                optimizer.step()
                optimizer.zero_grad()
        assert "mezzo::gemm" in {event.name for event in profile.events()}
    start = flat(mlp(width=64).parameters())
    change = flat(mezzo.fp32_state_dict(model).values()) - start
    assert relative_error(change, flat(twin.parameters()) - start) < 0.02
    assert native.current_region() is None


@apart
def test_so_it_does_in_an_unedited_script():
    def change():
        model = mlp(width=64)
        start, optimizer = flat(model.parameters()), optimizers_of(model, optim.Muon)[0]
        loss_of(model).backward()
        with torch.profiler.profile() as profile:
            optimizer.step()
        return flat(model.parameters()) - start, {event.name for event in profile.events()}

    expected, _ = change()
    amp.install()
    native.force_widening(True)
    actual, ops = change()
    assert "mezzo::gemm" in ops
    assert relative_error(actual, expected) < 0.02


@pytest.mark.usefixtures("widened")
def test_its_closure_runs_outside_that_region():
    model, regions = mlp(), []
    optimizer = optimizers_of(model, OwnMuon)[0]
    mezzo.initialize(model, optimizer)

    def closure():
        regions.append(native.current_region())
        backward(loss := loss_of(model), optimizer)
        return loss

    optimizer.step(closure)
    assert regions == [None]
