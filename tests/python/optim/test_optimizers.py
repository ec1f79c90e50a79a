"""Every optimizer's step, against the same optimizer in fp32 on the same true gradients."""

import contextlib
import copy
import functools
import math

import pytest
import torch
from torch import nn, optim

import mezzo
from toys import (
    Weight,
    assert_identical,
    assert_resumes,
    backward,
    loss_of,
    mlp,
    prepared,
    snapshot,
    step,
    train,
)

pytestmark = pytest.mark.usefixtures("device")


class CustomAdamW(optim.AdamW):
    def step(self, closure=None):
        for group in self.param_groups:
            group["lr"] *= 0.9
        return super().step(closure)


SPECIAL = {"Optimizer", "LBFGS", "SparseAdam"}  # These have tests of their own.
OPTIMIZERS = {name: getattr(optim, name) for name in optim.__all__ if name[0].isupper()}
OPTIMIZERS = {name: kind for name, kind in OPTIMIZERS.items() if name not in SPECIAL} | {
    "SGD with momentum": functools.partial(
        optim.SGD, momentum=0.9, dampening=0.1, weight_decay=0.1
    ),
    "SGD with Nesterov": functools.partial(optim.SGD, momentum=0.9, nesterov=True, maximize=True),
    "Adam with amsgrad": functools.partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    "Adam decoupled": functools.partial(optim.Adam, weight_decay=0.1, decoupled_weight_decay=True),
    "AdamW fused": functools.partial(optim.AdamW, fused=True, maximize=True),
    "AdamW with a tensor for lr": lambda weights, lr: optim.AdamW(weights, torch.tensor(lr)),
    "Adagrad with decays": functools.partial(
        optim.Adagrad, lr_decay=0.1, weight_decay=0.1, initial_accumulator_value=0.3, maximize=True
    ),
    "RMSprop centered": functools.partial(optim.RMSprop, alpha=0.9, centered=True, maximize=True),
    # With the usual eps its buffer sums terms near 10, whose last bit is above the tolerance.
    "RMSprop with momentum": functools.partial(
        optim.RMSprop, eps=0.1, momentum=0.8, weight_decay=0.1
    ),
    "a subclass": CustomAdamW,
}


def matrices(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh(), nn.Linear(16, 4, bias=False))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_masters_follow_the_fp32_optimizer(name, opt_level, dtype):
    settings = {"opt_level": opt_level, "dtype": dtype, "loss_scale": 256}
    # Muon orthogonalises in bf16, which magnifies the last bit of a clipped gradient.
    limit = math.inf if name == "Muon" else 0.25
    model, optimizer = prepared(matrices(), OPTIMIZERS[name], max_grad_norm=limit, **settings)
    twin = matrices()
    oracle = OPTIMIZERS[name](twin.parameters(), lr=1e-2)
    for seed in range(6):
        backward(loss_of(model, seed), optimizer)
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            theirs.grad = ours.grad.float() / 256
        norm = nn.utils.clip_grad_norm_(twin.parameters(), limit)
        oracle.step()
        optimizer.step()
        optimizer.zero_grad(set_to_none=seed % 2 == 0)
        assert mezzo.stats(optimizer).grad_norm == pytest.approx(norm.item(), rel=1e-5)
    close = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-7)
    close(mezzo.fp32_state_dict(model), twin.state_dict())
    # With fused=True, torch counts the steps on the GPU, and mezzo on the host.
    close(optimizer.state_dict()["state"], oracle.state_dict()["state"], check_device=False)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("opt_level", ["O2", "O3"])
def test_every_optimizer_resumes_bit_for_bit_and_skips_without_a_trace(name, opt_level, dtype):
    settings = {"opt_level": opt_level, "dtype": dtype, "loss_scale": 256}
    assert_resumes(lambda seed: prepared(matrices(seed), OPTIMIZERS[name], **settings))


@pytest.mark.parametrize("optimizer_type", [optim.Adam, CustomAdamW])
@pytest.mark.parametrize("dense", [True, False])
def test_at_o3_the_second_moment_decays(optimizer_type, dense, dtype):
    model = Weight(torch.zeros(5000))
    model, optimizer = prepared(model, optimizer_type, opt_level="O3", dtype=dtype, loss_scale=1)
    if not dense:
        model.weight.data = torch.zeros(10000, dtype=dtype)[::2]
    step(model(), optimizer)
    for _ in range(200):
        step(model() * 0, optimizer)
    moment = optimizer.state[model.weight]["exp_avg_sq"]
    assert moment.dtype == torch.bfloat16
    assert moment.float().mean().item() == pytest.approx(0.001 * 0.999**200, rel=5e-3)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop"])
def test_these_optimizers_never_run_their_own_step(name, monkeypatch):
    model, optimizer = prepared(Weight(torch.ones(1)), OPTIMIZERS[name])
    monkeypatch.setattr(OPTIMIZERS[name], "step", None)
    step(model(), optimizer)
    assert mezzo.fp32_state_dict(model)["weight"].item() < 1


def test_adagrad_starts_a_later_group_from_its_initial_accumulator():
    model = nn.ParameterList([torch.ones(1), torch.ones(1)])
    optimizer = optim.Adagrad([model[0]], lr=0.5, initial_accumulator_value=3)
    mezzo.initialize(model, optimizer)
    optimizer.add_param_group({"params": [model[1]]})
    step(model[1].sum(), optimizer)
    assert model[1].item() == 1 - 0.5 / math.sqrt(3 + 1)


def test_adagrad_passes_over_a_later_groups_own_initial_accumulator_as_torch_does():
    sums = []
    for prepare in (mezzo.initialize, lambda *_: None):
        model = nn.ParameterList([torch.ones(1), torch.ones(1)])
        optimizer = optim.Adagrad([model[0]], initial_accumulator_value=3)
        prepare(model, optimizer)
        optimizer.add_param_group({"params": [model[1]], "initial_accumulator_value": 8})
        model[1].sum().backward()
        try:
            optimizer.step()
            sums.append(optimizer.state[model[1]]["sum"].item())
        except KeyError:  # torch 2.11 makes no state for such a group.
            sums.append(None)
    assert sums[0] == sums[1]


def test_at_o3_centered_rmsprop_sees_a_variance_below_the_rounding_of_bf16():
    centered = functools.partial(optim.RMSprop, alpha=0.5, centered=True)
    model, optimizer = prepared(Weight(torch.zeros(999)), centered, lr=1e-3, opt_level="O3")
    twin = nn.Parameter(torch.zeros(1))
    oracle = centered([twin], lr=1e-3)
    for gradient in [1, 1 + 2**-6] * 15:
        step(model() * gradient, optimizer)
        twin.grad = torch.full([1], float(gradient))
        oracle.step()
    assert model.weight.float().mean().item() == pytest.approx(twin.item(), rel=2e-3)


def test_at_o3_weights_that_no_kernel_can_read_move_on_average(dtype):
    model = Weight(torch.ones(20000))
    model, optimizer = prepared(
        model, optim.SGD, lr=1e-4, opt_level="O3", dtype=dtype, loss_scale=1
    )
    model.weight.data = torch.ones(40000, dtype=dtype)[::2]
    for _ in range(50):
        step(model(), optimizer)
    assert model.weight.float().mean().item() == pytest.approx(0.995, abs=1.5e-4)


@pytest.mark.parametrize("optimizer_type", [optim.SparseAdam, optim.SGD, optim.Adagrad])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.not_simulated
def test_sparse_gradients(optimizer_type, dtype):
    twin = nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=True)
    oracle = optimizer_type(twin.parameters(), lr=2**-7)
    model, optimizer = prepared(
        copy.deepcopy(twin), optimizer_type, 2**-7, dtype=dtype, loss_scale=16
    )
    rows = torch.tensor([3] * 500 + [1])
    for _ in range(2):
        for _ in range(2):
            twin(rows).sum().backward()
            backward(model(rows[:99]).sum() + model(rows[99:]).sum(), optimizer)
        for each in (oracle, optimizer):
            each.step()
            each.zero_grad()
    assert mezzo.stats(optimizer).grad_norm == pytest.approx(math.hypot(1000, 1000, 2, 2))
    torch.testing.assert_close(mezzo.fp32_state_dict(model), twin.state_dict())


@pytest.mark.parametrize("way", ["plain", "weighted", "in fp32"])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.not_simulated
def test_sparse_gradients_of_a_bag_also_pass_a_cast_of_its_table(way, dtype):
    twin = nn.EmbeddingBag.from_pretrained(torch.ones(5, 2), freeze=False, mode="sum", sparse=True)
    model, optimizer = prepared(copy.deepcopy(twin), optim.SGD, dtype=dtype, loss_scale=1)
    rows = torch.tensor([[3, 1]] + [[3, 3]] * 500)
    weights = torch.full(rows.shape, 0.5) if way == "weighted" else None
    twin(rows, per_sample_weights=weights).sum().backward()
    with mezzo.fp32() if way == "in fp32" else contextlib.nullcontext():
        loss = model(rows, per_sample_weights=weights).sum()
    backward(loss, optimizer)
    assert_identical(model.weight.grad.to_dense(), twin.weight.grad.to_dense())


def closure_for(model, optimizer, gains):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(model) * next(gains, 1)
        backward(loss, optimizer)
        return loss

    return closure


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_converges_and_an_overflow_in_any_evaluation_undoes_its_step(line_search, dtype):
    lbfgs = functools.partial(optim.LBFGS, max_iter=8, line_search_fn=line_search)
    model, optimizer = prepared(mlp(), lbfgs, lr=0.5, dtype=dtype, loss_scale=256)
    start = loss_of(model)
    assert optimizer.step(closure_for(model, optimizer, iter([]))) == start
    before = snapshot(model, optimizer)
    optimizer.step(closure_for(model, optimizer, iter([1, 1, math.nan])))
    assert mezzo.stats(optimizer).skipped
    assert_identical(snapshot(model, optimizer), before)
    optimizer.step(closure_for(model, optimizer, iter([])))
    assert loss_of(model) < start / 10


@pytest.mark.parametrize("optimizer_type", [optim.AdamW, optim.Adamax, CustomAdamW])
def test_a_closure_is_the_same_as_a_loop(optimizer_type, dtype):
    looped, closed = (prepared(mlp(), optimizer_type, dtype=dtype, loss_scale=8) for _ in range(2))
    train(*looped, [0, 0])
    for _ in range(2):
        expected = loss_of(closed[0])
        assert closed[1].step(closure_for(*closed, iter([]))) == expected
    assert_identical(snapshot(*closed), snapshot(*looped))


@pytest.mark.parametrize("optimizer_type", [optim.AdamW, optim.Adamax])
def test_step_hooks_run_once_and_see_the_models_own_weights(optimizer_type):
    model, optimizer = prepared(Weight(torch.ones(1)), optimizer_type, lr=0.05)
    seen = []
    optimizer.register_step_post_hook(
        lambda o, *_: seen.append(o.param_groups[0]["params"][0].item())
    )
    step(model(), optimizer)
    assert seen == [model.weight.item()] != [1]


def test_a_weight_outside_the_model_is_trained_too():
    model, temperature = mlp(), nn.Parameter(torch.tensor(2.0))
    optimizer = optim.SGD([*model.parameters(), temperature], lr=0.5)
    mezzo.initialize(model, optimizer, dtype="fp16", loss_scale=64)
    step(loss_of(model) + temperature, optimizer)
    assert temperature.item() == 1.5


def test_a_layer_that_is_thawed_later_gets_a_master(dtype):
    model = Weight(torch.ones(1)).requires_grad_(False)
    model, optimizer = prepared(model, optim.SGD, lr=2**-14, dtype=dtype, loss_scale=1)
    assert optimizer.state_dict()["mezzo"]["masters"] == {}
    model.requires_grad_(True)
    for _ in range(3):
        step(model(), optimizer)
    assert mezzo.fp32_state_dict(model)["weight"].item() == 1 - 3 * 2**-14


def test_a_graph_from_before_the_step_is_refused_as_in_fp32():
    model, optimizer = prepared(mlp())
    stale = loss_of(model)
    train(model, optimizer, range(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_custom_optimizer_sees_the_attributes_of_the_weights():
    class Scaled(optim.Optimizer):
        def __init__(self, weights, lr):
            super().__init__(weights, {"lr": lr})

        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data -= weight.multiplier * weight.grad

    model, optimizer = prepared(Weight(torch.zeros(1)), Scaled)
    model.weight.multiplier = 3
    step(model(), optimizer)
    assert model.weight.item() == -3


def test_a_custom_optimizer_may_keep_its_closure_and_take_any_keyword():
    class Keeping(optim.SGD):
        def step(self, closure=None, state=None):
            self.kept = closure, state
            return closure()

    model, optimizer = prepared(mlp(), Keeping)
    loss = optimizer.step(closure_for(model, optimizer, iter([1, 2])), state=3)
    closure, state = optimizer.kept
    assert (closure(), state) == (2 * loss, 3)
