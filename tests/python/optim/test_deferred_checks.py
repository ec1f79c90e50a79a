"""The step of a GPU, which does not wait for its check, against the step that does."""

import copy
import dataclasses
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import mezzo
from mezzo._extension import native
from mezzo._optim.state import state_of
from toys import assert_identical, backward, loss_of, mlp, prepared, snapshot, step

SCALE = mezzo.LossScale(init_scale=1024, growth_interval=2)
OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, lr=1e-2, amsgrad=True),
    "momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "sgd": functools.partial(torch.optim.SGD, lr=0.1),
}


@pytest.fixture
def deferred():
    native.force_deferred_checks(True)
    yield
    native.force_deferred_checks(False)


@pytest.fixture
def checks(monkeypatch):
    """Whether each one was deferred."""
    seen, original = [], native.take_step

    def spy(*args, **kwargs):
        check = original(*args, **kwargs)
        seen.append(check.is_deferred)
        return check

    monkeypatch.setattr(native, "take_step", spy)
    return seen


class Average(nn.Module):
    """Buffers that are no norm's statistics."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("table", torch.ones(8).to(torch.float8_e4m3fn), persistent=False)

    def forward(self, x):
        self.mean.lerp_(x.detach().float().mean(), 0.5)
        return x


def run(makers, faults, steps=8, **settings):
    """`faults` has the steps whose input is NaN, and those whose loss overflows."""
    model = nn.Sequential(mlp(), nn.BatchNorm1d(4), Average())
    weights = list(model.parameters())
    optimizers = [make(weights[i :: len(makers)]) for i, make in enumerate(makers)]
    mezzo.initialize(model, optimizers, **settings)
    for index in range(steps):
        x = torch.randn(32, 8, generator=torch.Generator().manual_seed(index))
        output = model(x * (torch.nan if faults.get(index) == "input" else 1))
        loss = (output - x[:, :4]).square().mean()
        backward(loss * (torch.inf if faults.get(index) == "loss" else 1), optimizers)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    states = [snapshot(model, optimizer) for optimizer in optimizers]
    return states, dataclasses.astuple(mezzo.stats(optimizers[0]))


def both_ways(checks, *args, **kwargs):
    expected = run(*args, **kwargs)
    assert not any(checks)
    checks.clear()
    native.force_deferred_checks(True)
    try:
        actual = run(*args, **kwargs)
    finally:
        native.force_deferred_checks(False)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    return actual


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_with_overflows_ends_in_the_same_bits(name, level, dtype, checks):
    faults = {0: "loss", 2: "input", 3: "loss", 7: "input"}
    settings = {"opt_level": level, "dtype": dtype, "loss_scale": SCALE, "max_grad_norm": 0.1}
    _, (scale, skipped, skipped_steps, _) = both_ways(
        checks, [OPTIMIZERS[name]], faults, **settings
    )
    assert checks == [True] * 8
    assert (scale, skipped, skipped_steps) == (128, True, 4)  # Halved four times, doubled once.


def test_a_run_without_scale_or_clipping_ends_in_the_same_bits(checks):
    (state,), _ = both_ways(checks, [OPTIMIZERS["adamw"]], {3: "input"})
    assert state["optimizer"][0]["step"] == 7
    assert all(checks)


@pytest.mark.parametrize("second", ["adamw", "general"])
def test_optimizers_that_were_passed_together_share_a_deferred_check(second, checks):
    makers = [OPTIMIZERS["adamw"], OPTIMIZERS.get(second, torch.optim.NAdam)]
    both_ways(checks, makers, {2: "loss", 5: "input"}, loss_scale=SCALE, max_grad_norm=0.1)
    assert checks[2:] == [True, second == "adamw"] * 7


def test_a_skipped_first_step_leaves_no_state(deferred):
    model, optimizer = prepared(mlp())
    step(loss_of(model) * torch.inf, optimizer)
    assert not optimizer.state


def test_a_checkpoint_holds_the_count_after_a_skip_that_nobody_has_seen(deferred):
    model, optimizer = prepared(mlp(), loss_scale=SCALE)
    step(loss_of(model), optimizer)
    before = copy.deepcopy(optimizer.state_dict())
    step(loss_of(model) * torch.inf, optimizer)
    assert_identical(optimizer.state_dict()["state"], before["state"])
    step(loss_of(model) * torch.inf, optimizer)
    optimizer.load_state_dict(before)
    assert mezzo.stats(optimizer).loss_scale == 1024
    assert_identical(optimizer.state_dict()["state"], before["state"])


def test_an_earlier_hook_of_the_users_sees_the_count_after_a_skip(deferred):
    model, counts = mlp(), []
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.register_state_dict_post_hook(lambda _, s: counts.append(int(s["state"][0]["step"])))
    mezzo.initialize(model, optimizer)
    step(loss_of(model), optimizer)
    step(loss_of(model) * torch.inf, optimizer)
    optimizer.state_dict()
    assert counts == [1]


def test_a_run_of_skips_is_reported_at_its_step_and_by_name(deferred):
    scale = mezzo.LossScale(init_scale=1, min_scale=1, patience=3)
    model, optimizer = prepared(mlp(), loss_scale=scale)
    step(loss_of(model), optimizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "mezzo has skipped")
        for _ in range(2):
            step(loss_of(model) * torch.inf, optimizer)
        with pytest.raises(RuntimeError, match=r"in 3 steps in a row.* 3\.bias"):
            step(loss_of(model) * torch.inf, optimizer)


def test_the_host_reads_no_value_of_the_device_while_it_checks(deferred):
    model, optimizer = prepared(nn.Sequential(mlp(), nn.BatchNorm1d(4)), max_grad_norm=1.0)
    backward(loss_of(model), optimizer)

    def reads(may_defer):
        ops = []

        class Spy(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                ops.append(op)
                return op(*args, **kwargs or {})

        with Spy():
            state_of(optimizer).control.check_gradients(0, None, may_defer)
        return ops.count(torch.ops.aten._local_scalar_dense.default)

    assert reads(may_defer=False) > 0
    assert reads(may_defer=True) == 0
