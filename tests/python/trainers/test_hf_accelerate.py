"""`mezzo.hf.enable`: what is particular to Accelerate."""

import accelerate
import pytest
import torch
from torch import nn

import mezzo
import mezzo.hf
from benchmarks.train.trainer_loops import forget_accelerators
from toys import loss_of, mlp, relative_error, true_gradients


@pytest.fixture(autouse=True)
def _apart():
    forget_accelerators()
    yield
    forget_accelerators()


def accelerated(**options):
    accelerator, model = mezzo.hf.enable(accelerate.Accelerator(cpu=True), **options), mlp()
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))


@pytest.mark.parametrize("order", ["emo", "eom", "moe", "oem"])
def test_enable_model_and_optimizer_may_come_in_any_order(order):
    accelerator = accelerate.Accelerator(cpu=True)
    model = nn.Sequential(nn.BatchNorm1d(8), mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    results = {}
    for letter in order:
        if letter == "e":
            mezzo.hf.enable(accelerator, dtype="fp16")
        else:
            results[letter] = accelerator.prepare(model if letter == "m" else optimizer)
    accelerator.backward(loss_of(model) * 1e9)
    results["o"].step()
    assert accelerator.optimizer_step_was_skipped
    assert not model[0].running_mean.any()


CLIPS = {
    "L2": lambda on, weights: on.clip_grad_norm_(weights, 0.01),
    "largest": lambda on, weights: on.clip_grad_norm_(weights, 0.01, float("inf")),
    "one weight": lambda on, weights: on.clip_grad_norm_(next(weights), 0.01),
    "value": lambda on, weights: on.clip_grad_value_(weights, 0.01),
}


@pytest.mark.parametrize("clip", CLIPS)
def test_clipping_acts_at_once_on_true_gradients(clip, dtype):
    plain = mlp()
    accelerator, model, optimizer = accelerated(dtype=dtype, loss_scale=1024)
    for seed in range(2):
        loss_of(plain, seed).backward()
        accelerator.backward(loss_of(model, seed))
        expected = CLIPS[clip](torch.nn.utils, plain.parameters())
        norm = CLIPS[clip](accelerator, model.parameters())
        torch.testing.assert_close(norm, expected, rtol=0.02, atol=0)
    ours = torch.cat([gradient.flatten() for gradient in true_gradients(optimizer)])
    theirs = torch.cat([weight.grad.flatten() for weight in plain.parameters()])
    assert relative_error(ours, theirs) < 8 * torch.finfo(dtype).eps


def test_clipping_by_norm_makes_no_fp32_copy_of_an_fp16_gradient():
    accelerator, model, optimizer = accelerated(dtype="fp16", loss_scale=1024)
    accelerator.backward(loss_of(model))
    with torch.profiler.profile(profile_memory=True) as profile:
        accelerator.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    largest = max(event.nbytes() for event in profile.profiler.kineto_results.events())
    assert largest < 4 * model[3].weight.numel()
    assert mezzo.stats(optimizer).grad_norm == pytest.approx(0.01, rel=1e-4)


def test_the_masters_may_be_named_for_clipping(dtype):
    accelerator, model, optimizer = accelerated(dtype=dtype, loss_scale=1024)
    accelerator.backward(loss_of(model))
    accelerator.clip_grad_norm_(mezzo.master_params(optimizer), 0.01)
    norm = torch.nn.utils.get_total_norm(true_gradients(optimizer))
    assert norm.item() == pytest.approx(0.01, rel=0.01)


def test_zero_grad_takes_the_optimizers_own_argument():
    accelerator, model, optimizer = accelerated()
    accelerator.backward(loss_of(model))
    optimizer.zero_grad(set_to_none=False)
    assert not model[0].weight.grad.any()
    optimizer.zero_grad(set_to_none=True)
    assert model[0].weight.grad is None


def test_unscale_gradients_unscales_or_says_why_not():
    plain = mlp()
    loss_of(plain).backward()
    accelerator, model, _ = accelerated(dtype="fp16", opt_level="O1", loss_scale=1024)
    accelerator.backward(loss_of(model))
    accelerator.unscale_gradients()
    assert relative_error(model[0].weight.grad, plain[0].weight.grad) < 0.01
    with pytest.raises(ValueError, match="master_params"):
        accelerated(dtype="fp16")[0].unscale_gradients()


def test_accelerates_autocast_is_mezzos():
    accelerator, x = accelerated(dtype="fp16")[0], torch.ones(2, 2)
    with accelerator.autocast():
        assert (x @ x).dtype == torch.float16
        with accelerator.autocast(accelerate.AutocastKwargs(enabled=False)):
            assert (x @ x).dtype == torch.float32


def test_an_optimizer_that_was_not_prepared_is_noticed():
    accelerator = mezzo.hf.enable(accelerate.Accelerator(cpu=True))
    with pytest.raises(RuntimeError, match=r"pass the optimizer to accelerator\.prepare"):
        accelerator.backward(loss_of(accelerator.prepare(mlp())))


def test_prepare_refuses_an_optimizer_before_it_changes_the_model():
    class Lomo(torch.optim.SGD):
        pass

    accelerator, model = mezzo.hf.enable(accelerate.Accelerator(cpu=True)), mlp()
    with pytest.raises(ValueError, match="cannot serve the optimizer Lomo"):
        accelerator.prepare(model, Lomo(model.parameters()))
    assert model[0].weight.dtype == torch.float32
