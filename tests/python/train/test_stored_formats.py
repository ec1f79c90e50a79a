"""Checkpoints: plain ones, mezzo's own, and one of each released version."""

import pytest
import torch

import mezzo
from toys import (
    FIXTURES,
    Weight,
    assert_identical,
    loss_of,
    mlp,
    prepared,
    step,
    through_a_file,
    train,
)


def plain_run():
    model = mlp()
    optimizer = torch.optim.NAdam(model.parameters(), lr=1e-2)
    for seed in range(3):
        loss_of(model, seed).backward()
        optimizer.step()
    return model.state_dict(), optimizer.state_dict()


@pytest.mark.parametrize("before", [True, False])
def test_a_plain_checkpoint_loads_before_or_after_initialize_and_loses_no_bits(before, dtype):
    stored_model, stored_optimizer = plain_run()
    model = mlp(seed=1)
    optimizer = torch.optim.NAdam(model.parameters())
    if not before:
        mezzo.initialize(model, optimizer, dtype=dtype)
    model.load_state_dict(stored_model)
    optimizer.load_state_dict(stored_optimizer)
    mezzo.initialize(model, optimizer, dtype=dtype)
    assert_identical(mezzo.fp32_state_dict(model), stored_model)
    assert_identical(optimizer.state_dict()["state"], stored_optimizer["state"])


@pytest.mark.parametrize("exact", [False, True], ids=["state_dict", "fp32_state_dict"])
def test_masters_that_a_plain_optimizer_has_dropped_are_missed_aloud(exact, dtype):
    saved, saved_optimizer = prepared(mlp(), dtype=dtype, loss_scale=8)
    train(saved, saved_optimizer, range(2))
    model = mlp(seed=1)
    optimizer = torch.optim.AdamW(model.parameters())
    weights = mezzo.fp32_state_dict(saved) if exact else saved.state_dict()
    model.load_state_dict(through_a_file(weights))
    optimizer.load_state_dict(saved_optimizer.state_dict())
    if not exact:
        with pytest.warns(UserWarning, match="have no masters.*load it after"):
            mezzo.initialize(model, optimizer, dtype=dtype)
        model.load_state_dict(saved.state_dict())
        optimizer.load_state_dict(saved_optimizer.state_dict())
    mezzo.initialize(model, optimizer, dtype=dtype)
    assert_identical(mezzo.fp32_state_dict(model), mezzo.fp32_state_dict(saved))


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_state_that_a_plain_optimizer_has_rounded_is_missed_aloud(dtype):
    model = mezzo.initialize(mlp(), dtype=dtype)
    mezzo.initialize(model, torch.optim.Adagrad(model.parameters()), dtype=dtype)  # Has no steps.
    optimizer = torch.optim.NAdam(model.parameters())
    optimizer.load_state_dict(plain_run()[1])
    with pytest.warns(UserWarning, match="state has only 16 bits.*load it after"):
        mezzo.initialize(model, optimizer, dtype=dtype)


def test_plain_pytorch_opens_what_mezzo_saved(dtype):
    model, optimizer = prepared(mlp(), dtype=dtype, loss_scale=8)
    train(model, optimizer, range(3))
    plain = mlp(seed=1)
    plain_optimizer = torch.optim.AdamW(plain.parameters())
    plain.load_state_dict(through_a_file(mezzo.fp32_state_dict(model)))
    plain_optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_identical(plain.state_dict(), mezzo.fp32_state_dict(model))
    assert_identical(plain_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("settings", [{"dtype": "fp16"}, {"opt_level": "O1"}], ids=str)
def test_a_run_can_go_on_with_other_settings(settings):
    source = prepared(mlp())
    train(*source, range(3))
    model, optimizer = prepared(mlp(seed=1), **settings)
    model.load_state_dict(mezzo.fp32_state_dict(source[0]))
    optimizer.load_state_dict(source[1].state_dict())
    assert_identical(mezzo.fp32_state_dict(model), mezzo.fp32_state_dict(source[0]))
    # A run without a scale says nothing about the scale to start from.
    assert mezzo.stats(optimizer).loss_scale == (65536 if "dtype" in settings else 1)


# The fixtures hold an overflow, then three AdamW steps of 1e-3 from weights and gradients of 1.
# Version 2 has its moments in 8 bits.


@pytest.mark.parametrize("name", ["bf16", "fp16"])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_each_version_of_an_optimizers_checkpoint_opens_whole(name, version, state_dtype):
    stored = torch.load(FIXTURES / f"checkpoints_v{version}.pt")[name]
    settings = {"dtype": name, "loss_scale": "dynamic", "state_dtype": state_dtype}
    model, optimizer = prepared(Weight(torch.zeros(2)), **settings)
    model.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    stats = mezzo.stats(optimizer)
    assert (stats.loss_scale, stats.skipped_steps) == (32768, 1)
    step(model(), optimizer)
    assert mezzo.fp32_state_dict(model)["weight"].tolist() == pytest.approx([0.996] * 2, abs=1e-6)


def test_a_model_that_was_pickled_whole_still_opens():
    model = torch.load(FIXTURES / "pickled_model_v1.pt", weights_only=False)
    assert (model[0].weight.dtype, model[1].weight.dtype) == (torch.bfloat16, torch.float32)
    assert mezzo.fp32_state_dict(model)["0.weight"].item() == pytest.approx(0.997, abs=1e-7)
    assert model(torch.ones(1)).item() == pytest.approx(255 / 256 * 0.997, abs=1e-7)
