"""What reaches the simulated GPU: how many launches, in which types, and where the host waits."""

import copy

import pytest
import torch
from torch import nn

import mezzo
from benchmarks.gpu import narrow_models
from toys import backward, loss_of, mlp, prepared, train

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.only_on("cuda")]


def steady_step(simulator, trainee, micro_batches):
    for _ in range(3):
        with simulator.log() as log:
            trainee.step(micro_batches)
    return log


@pytest.mark.parametrize("name", narrow_models.MODELS)
@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("low", ["bf16", "fp16"])
def test_a_step_takes_no_more_launches_than_autocast_and_one_wait(
    simulator, name, micro_batches, low
):
    theirs = steady_step(simulator, narrow_models.UnderAutocast(name, low), micro_batches)
    for level in ("O1", "O2"):
        ours = steady_step(simulator, narrow_models.UnderMezzo(name, low, level), micro_batches)
        assert len(ours.launches) <= len(theirs.launches), level
        # The model's own code waits under both. The event is the last step's check.
        assert sorted(ours.waits) == sorted([*theirs.waits, "event"]), level


@pytest.mark.parametrize("set_to_none", [True, False])
def test_adding_a_micro_batch_to_a_weights_gradient_is_one_launch(simulator, set_to_none, dtype):
    model, optimizer = prepared(nn.Linear(8, 4, bias=False), dtype=dtype, loss_scale=8)
    logs = []
    for _ in range(2):
        optimizer.zero_grad(set_to_none)
        for _ in range(2):
            loss = loss_of(model)
            with simulator.log() as log:
                backward(loss, optimizer)
            logs.append(log.counts)
        optimizer.step()
    one_more = logs[0] + type(logs[0])(["mezzo::accumulate"])
    assert logs[1:] == [one_more, logs[0] if set_to_none else one_more, one_more]


class Idle(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {})

    def step(self):
        pass


@pytest.mark.parametrize("optimizer_type", [Idle, torch.optim.AdamW])
@pytest.mark.parametrize("opt_level", ["O1", "O2", "O3"])
def test_the_launches_around_passes_and_in_a_step_do_not_grow_with_the_model(
    simulator, optimizer_type, opt_level, dtype
):
    def own_launches(layers):
        blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(layers)]
        settings = {"opt_level": opt_level, "dtype": dtype, "loss_scale": 1, "max_grad_norm": 1e-6}
        model, optimizer = prepared(nn.Sequential(mlp(), *blocks), optimizer_type, **settings)
        train(model, optimizer, range(2))
        with simulator.log() as passes:
            backward(loss_of(model), optimizer)
        with simulator.log() as stepping:
            optimizer.step()
            optimizer.zero_grad()
        assert not mezzo.stats(optimizer).skipped
        return passes.counts["mezzo::back_up"], len(stepping.launches)

    assert own_launches(30) == own_launches(1) <= (1, 8)


def test_o3_narrows_another_optimizers_moments_in_one_launch(simulator):
    model, optimizer = prepared(mlp(), torch.optim.NAdam, opt_level="O3")
    train(model, optimizer, range(2))
    backward(loss_of(model), optimizer)
    with simulator.log() as log:
        optimizer.step()
    # The weights each way, and the moments.
    assert (log.counts["mezzo::copy_masters"], log.counts["mezzo::unscale"]) == (3, 2)


def test_the_operands_of_a_product_are_cast_in_one_launch(simulator):
    layer, x = nn.Linear(8, 8), torch.ones(4, 8)
    with mezzo.autocast("bf16"), simulator.log() as log:
        layer(x)
    assert [launch.name for launch in log.launches] == ["mezzo::convert", "addmm"]


@pytest.mark.parametrize("affine", [True, False])
def test_an_rms_norm_runs_once_on_torchs_fused_kernel(simulator, affine, dtype):
    norm = nn.RMSNorm(8, elementwise_affine=affine)
    x = torch.randn(4, 8, dtype=dtype, requires_grad=True)
    with mezzo.autocast(dtype), simulator.log() as log:
        norm(x).backward(x.detach())
    # The simulator's formula for that kernel takes one root, and the one for its backward none.
    assert log.counts["rsqrt"] == 1
    assert log.counts["pow"] == 1


def test_loading_and_copying_masters_takes_one_launch_for_each_weight(simulator, dtype):
    model = mezzo.initialize(nn.Linear(8, 8, bias=False), dtype=dtype)
    with simulator.log() as log:
        model.load_state_dict(copy.copy(mezzo.fp32_state_dict(model)))
    assert log.counts["mezzo::copy_masters"] == 2


def test_the_simulator_refuses_what_cuda_lacks(simulator):
    bag = nn.EmbeddingBag(3, 4, mode="max").bfloat16()
    with pytest.raises(RuntimeError, match="not implemented for BFloat16"):
        bag(torch.tensor([[1, 2]])).sum().backward()
    with pytest.raises(RuntimeError, match="in the type of its input"):
        nn.LayerNorm(4)(torch.ones(4).bfloat16())
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2) + torch.ones(2, device="cpu")
