"""Loss scaling, and the gradients that users see between backward and the step."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.optim import SGD

import mezzo
from toys import (
    Weight,
    assert_identical,
    backward,
    loss_of,
    mlp,
    prepared,
    relative_error,
    seeded,
    snapshot,
    step,
    true_gradients,
)

pytestmark = pytest.mark.usefixtures("device")


def descent(values=(0.0,), **settings):
    """A weight that moves by exactly minus its true gradient."""
    return prepared(Weight(torch.tensor(values)), SGD, lr=1, **settings)


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({"dtype": "fp16"}, 65536),
        ({"dtype": "bf16"}, 1),
        ({"dtype": "bf16", "loss_scale": "dynamic"}, 65536),
        ({"dtype": "fp16", "loss_scale": 0.25}, 0.25),
        ({"dtype": "fp16", "loss_scale": mezzo.LossScale(8)}, 8),
    ],
)
def test_the_loss_is_multiplied_by_the_scale(settings, scale):
    _, optimizer = descent(**settings)
    with mezzo.scale_loss(torch.tensor(3.0, dtype=torch.half), optimizer) as scaled:
        assert scaled.item() == 3 * scale == 3 * mezzo.stats(optimizer).loss_scale


def test_the_scale_follows_its_settings():
    scale = mezzo.LossScale(
        16, growth_factor=4, backoff_factor=0.125, growth_interval=2, min_scale=4, max_scale=128
    )
    model, optimizer = descent(loss_scale=scale)
    history = []
    for gain in (1, 1, 1, 1, math.inf, 1, math.nan):
        step(model() * gain, optimizer)
        history.append(mezzo.stats(optimizer))
    assert [stats.loss_scale for stats in history] == [16, 64, 64, 128, 16, 16, 4]
    assert [stats.skipped for stats in history] == [False] * 4 + [True, False, True]
    assert (history[-1].skipped_steps, model.weight.item()) == (2, -5)


def test_scaling_saves_a_gradient_that_fp16_would_lose():
    model, optimizer = prepared(Weight(torch.zeros(1)), SGD, lr=2**30, dtype="fp16")
    step(model() * 2**-30, optimizer)
    assert model.weight.item() == -1


@pytest.mark.parametrize("opt_level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("grad_dtype", [None, "fp32"])
def test_master_params_hold_the_true_gradients_however_often_it_is_called(
    opt_level, grad_dtype, dtype
):
    plain = mlp()
    loss_of(plain).backward()
    model, optimizer = prepared(
        mlp(), opt_level=opt_level, dtype=dtype, grad_dtype=grad_dtype, loss_scale=1024
    )
    backward(loss_of(model), optimizer)
    first = true_gradients(optimizer)
    assert_identical(true_gradients(optimizer), first)
    for ours, theirs in zip(first, plain.parameters(), strict=True):
        assert relative_error(ours, theirs.grad) < 4 * torch.finfo(dtype).eps


def test_master_params_are_the_parameters_in_bf16_and_the_masters_in_fp16():
    model, optimizer = descent([0.1], dtype="bf16")
    assert mezzo.master_params(optimizer)[0] is model.weight
    _, optimizer = descent([0.1], dtype="fp16")
    assert_identical(mezzo.master_params(optimizer)[0], torch.tensor([0.1]))


@pytest.mark.parametrize("opt_level", ["O1", "O2", "O3"])
def test_the_step_uses_the_users_own_clipping(opt_level, dtype):
    model, optimizer = descent(opt_level=opt_level, dtype=dtype, loss_scale=64)
    backward(model() * 8, optimizer)
    assert nn.utils.clip_grad_norm_(mezzo.master_params(optimizer), 2) == 8
    optimizer.step()
    assert model.weight.item() == pytest.approx(-2)


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_looking_at_the_gradients_between_micro_batches_changes_nothing(opt_level, dtype):
    model, optimizer = descent(opt_level=opt_level, dtype=dtype, loss_scale=64)
    for total in (1, 2, 3):
        backward(model(), optimizer)
        assert true_gradients(optimizer)[0].item() == total
    optimizer.step()
    assert model.weight.item() == -3


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_clipping_by_value_does_not_hide_an_overflow(opt_level, dtype):
    model, optimizer = descent(opt_level=opt_level, dtype=dtype, loss_scale=64)
    backward(model() * math.inf, optimizer)
    nn.utils.clip_grad_value_(mezzo.master_params(optimizer), 1)
    optimizer.step()
    assert (mezzo.stats(optimizer).skipped, model.weight.item()) == (True, 0)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("by_model", [True, False])
def test_cleared_gradients_are_gone_for_good(set_to_none, by_model, dtype):
    model, optimizer = descent(dtype=dtype, loss_scale=4)
    for gain in (1000.3, 0.7, math.inf):
        backward(model() * gain, optimizer)
        mezzo.master_params(optimizer)
    (model if by_model else optimizer).zero_grad(set_to_none)
    step(model(), optimizer)
    assert model.weight.item() == -1


def test_a_gradient_set_by_hand_is_a_true_one(dtype):
    model, optimizer = descent(dtype=dtype, loss_scale=64)
    step(model(), optimizer)
    model.weight.grad = torch.full_like(model.weight, 2)
    optimizer.step()
    assert model.weight.item() == -3


def test_sums_that_no_kernel_can_read_are_exact_too(dtype):
    model, _optimizer = descent([0.0, 0.0], dtype=dtype, loss_scale=1)
    model.weight.grad = torch.zeros(4, dtype=dtype)[::2]
    for _ in range(3000):
        model().backward()
    assert model.weight.grad.tolist() == [torch.tensor(3000, dtype=dtype).item()] * 2


def test_hooks_on_accumulation_run_for_every_micro_batch():
    model, optimizer = descent()
    seen = []
    model.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.item()))
    for _ in range(3):
        backward(model(), optimizer)
    assert seen == [1, 2, 3]


def test_a_gradient_penalty_matches_fp32(dtype, route):
    def penalised(model, grad):
        x = seeded(16, 8).requires_grad_()
        (slope,) = grad(model(x).mean(), x, create_graph=True)
        return (64 * slope).square().sum()

    plain = mlp()
    penalised(plain, torch.autograd.grad).backward()
    model, optimizer = prepared(mlp(), dtype=dtype, loss_scale=32)
    loss = penalised(model, lambda *args, **kwargs: mezzo.grad(*args, optimizer, **kwargs))
    assert all(weight.grad is None for weight in model.parameters())
    backward(loss, optimizer)
    assert (
        relative_error(true_gradients(optimizer)[0], plain[0].weight.grad)
        < 8 * torch.finfo(dtype).eps
    )


def pair(together, **settings):
    models = [Weight(torch.zeros(1)) for _ in range(2)]
    optimizers = [SGD(model.parameters(), lr=1) for model in models]
    for group in [slice(2)] if together else [slice(1), slice(1, 2)]:
        mezzo.initialize(models[group], optimizers[group], **settings)
    return models, optimizers


def step_each(optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("bad", [0, 1])
def test_optimizers_share_a_skip_and_a_scale_only_if_passed_together(together, bad, dtype):
    models, optimizers = pair(together, dtype=dtype, loss_scale=mezzo.LossScale(64))
    backward(models[bad]() * math.inf + models[1 - bad](), optimizers)
    step_each(optimizers)
    assert (models[bad].weight.item(), mezzo.stats(optimizers[bad]).loss_scale) == (0, 32)
    good = (models[1 - bad].weight.item(), mezzo.stats(optimizers[1 - bad]).loss_scale)
    assert good == ((0, 32) if together else (-1, 64))
    backward(models[0]() + models[1](), optimizers)  # Apart, their scales now differ.
    step_each(optimizers)
    assert [models[i].weight.item() for i in (bad, 1 - bad)] == [-1, good[0] - 1]


def test_optimizers_passed_together_share_one_norm(dtype):
    models, optimizers = pair(together=True, dtype=dtype, loss_scale=8, max_grad_norm=2.5)
    backward(models[0]() * 3, optimizers[0])
    backward(models[1]() * 4, optimizers[1])
    step_each(optimizers)
    assert [mezzo.stats(optimizer).grad_norm for optimizer in optimizers] == [5, 5]
    assert [model.weight.item() for model in models] == [-1.5, -2]


def test_gradients_that_wait_while_the_shared_scale_changes_stay_true():
    models, optimizers = pair(True, dtype="fp16", loss_scale=mezzo.LossScale(2, growth_interval=1))
    for _ in range(3):
        backward(models[0]() + models[1](), optimizers)
        step_each(optimizers[:1])
    step_each(optimizers[1:])
    assert [model.weight.item() for model in models] == [-3, -3]
    assert mezzo.stats(optimizers[1]).loss_scale == 16


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_gan_takes_turns_although_each_loss_reaches_both_models(set_to_none):
    models, optimizers = pair(together=False, dtype="fp16", loss_scale=64)
    for turn in (0, 1, 0, 1):
        models[turn].zero_grad(set_to_none)
        backward(models[turn]() + 100 * models[1 - turn](), optimizers[turn])
        optimizers[turn].step()
    assert [model.weight.item() for model in models] == [-2, -2]


def test_a_skipped_step_restores_other_buffers_only_if_they_are_spoilt():
    def forward(weight, x):
        model.average.lerp_(x, 0.5)
        model.calls += 1
        return (weight * x).sum()

    model = Weight(torch.ones(1), forward)
    model.register_buffer("average", torch.ones(1))
    model.register_buffer("calls", torch.zeros(1))
    model, optimizer = prepared(model)
    before = snapshot(model, optimizer)
    step(model(torch.tensor([math.nan])), optimizer)
    before["model"]["calls"] += 1
    assert_identical(snapshot(model, optimizer), before)


@pytest.mark.parametrize("opt_level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("ask_again", [True, False])
def test_gradients_can_be_set_through_master_params(opt_level, ask_again, dtype):
    model, optimizer = descent(opt_level=opt_level, dtype=dtype, loss_scale=64)
    parts = []
    for gain in (1, 2):
        backward(model() * gain, optimizer)
        (master,) = mezzo.master_params(optimizer)
        parts.append(master.grad.clone())
        optimizer.zero_grad()
    if ask_again:
        (master,) = mezzo.master_params(optimizer)
    master.grad = sum(parts)
    step(model() * 4, optimizer) if ask_again else optimizer.step()
    assert model.weight.item() == (-7 if ask_again else -3)


def test_what_autograd_grad_returns_for_the_scaled_loss_can_be_assigned(dtype):
    model, optimizer = descent(dtype=dtype, loss_scale=64)
    with mezzo.scale_loss(model(), optimizer) as scaled:
        (model.weight.grad,) = torch.autograd.grad(scaled, model.weight)
    optimizer.step()
    assert model.weight.item() == -1


def test_a_peers_gradient_that_has_had_its_step_no_longer_counts(dtype):
    models, optimizers = pair(together=True, dtype=dtype, loss_scale=4)
    for turn, gain in ((0, math.inf), (1, 1), (1, 1)):
        optimizers[turn].zero_grad()
        backward(models[turn]() * gain, optimizers[turn])
        optimizers[turn].step()
    assert (models[1].weight.item(), mezzo.stats(optimizers[1]).grad_norm) == (-2, 1)
    optimizers[0].step()
    assert (models[0].weight.item(), mezzo.stats(optimizers[0]).skipped) == (0, True)


def test_a_weight_that_was_thawed_is_watched_from_the_next_forward_pass():
    model, optimizer = prepared(Weight(torch.zeros(1)).requires_grad_(False))
    model.requires_grad_(True)
    for _ in range(1000):
        model().backward()
    assert true_gradients(optimizer)[0].item() == 1000


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_skipped_step_restores_a_buffer_that_forward_replaces(size):
    def forward(weight, x):
        model.codebook = (model.codebook + x) / 2
        return weight.sum() * x

    model = Weight(torch.ones(1), forward)
    model.register_buffer("codebook", torch.ones(size))
    model, optimizer = prepared(model)
    for x in (3, math.nan):
        step(model(x), optimizer)
    assert model.codebook.unique().tolist() == [2]


def test_statistics_that_another_models_pass_has_spoilt_are_put_back():
    model, optimizer = prepared(nn.BatchNorm1d(1))
    model(torch.full((2, 1), math.inf))  # As in the turn of a GAN's generator.
    step(model(torch.randn(2, 1)).sum(), optimizer)
    assert (model.running_mean.item(), model.running_var.item()) == (0, 1)


def test_backward_passes_on_several_threads_add_up(dtype, device):
    model, optimizer = prepared(mlp(), dtype=dtype, loss_scale=4)

    def work(_):
        for _ in range(100):
            backward(model(torch.ones(2, 8, device=device)).sum(), optimizer)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert true_gradients(optimizer)[-1].tolist() == [800] * 4
