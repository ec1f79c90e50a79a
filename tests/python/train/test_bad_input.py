"""Each mistake gets an error that names it, and leaves model and optimizer as they were."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import mezzo
from toys import assert_identical, backward, loss_of, mlp, prepared, snapshot, step, train


def assert_untouched(model, optimizer):
    assert_identical(model.state_dict(), mlp().state_dict())
    assert not any("forward" in vars(module) for module in model.modules())
    assert "step" not in vars(optimizer)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"opt_level": "O4"}, ValueError, 'the levels are "O0"'),
        ({"opt_level": "02"}, ValueError, "the letter O"),
        ({"dtype": "fp8"}, ValueError, 'unknown dtype "fp8"'),
        ({"dtype": torch.int8}, ValueError, "unknown dtype"),
        ({"dtype": "fp32"}, ValueError, "use level O0"),
        ({"output_dtype": "double"}, ValueError, "unknown output_dtype"),
        ({"grad_dtype": "fp16"}, ValueError, "grad_dtype must be"),
        ({"state_dtype": "fp16"}, ValueError, 'state_dtype must be "fp32", "bf16", "int8"'),
        ({"state_dtype": 8}, ValueError, "state_dtype must be"),
        ({"loss_scale": "auto"}, ValueError, '"dynamic"'),
        ({"loss_scale": 0}, ValueError, "positive"),
        ({"loss_scale": float("nan")}, ValueError, "positive"),
        ({"max_grad_norm": -1}, ValueError, "above 0"),
        ({"max_grad_norm": "1"}, TypeError, "a number"),
        ({"policy": {"fp32": ["exp"]}}, TypeError, "Policy or a path"),
        ({"policy": "absent.toml"}, FileNotFoundError, "absent.toml"),
    ],
    ids=str,
)
def test_a_bad_setting(settings, error, message):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(error, match=message):
        mezzo.initialize(model, optimizer, **settings)
    assert_untouched(model, optimizer)


@pytest.mark.parametrize(
    "settings",
    [{"growth_interval": 0}, {"backoff_factor": 2}, {"init_scale": 2**30}, {"patience": 0.5}],
)
def test_a_bad_setting_of_the_scaler(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        mezzo.LossScale(**settings)


def test_an_optimizer_of_another_model():
    model, optimizer = mlp(), torch.optim.SGD(mlp().parameters())
    with pytest.raises(ValueError, match="belongs to another model"):
        mezzo.initialize(model, optimizer)
    assert_untouched(model, optimizer)


def test_arguments_in_the_wrong_order():
    model = mlp()
    with pytest.raises(TypeError, match="models must be a torch Module"):
        mezzo.initialize(torch.optim.SGD(model.parameters()), model)


def test_a_weight_past_fp16s_range_converts_none():
    model = mlp()
    model[3].bias.data[0] = 1e5
    with pytest.raises(ValueError, match=r'"3\.bias" reaches 1e\+05'):
        mezzo.initialize(model, dtype="fp16")
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def on_two_devices():
    model = nn.Sequential(nn.DataParallel(mlp()))
    model[0].device_ids = [0, 1]
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LazyLinear(1), "lazy"),
        (on_two_devices, '"0" is a DataParallel on 2 devices.* use DistributedDataParallel'),
    ],
)
def test_a_model_that_cannot_be_prepared(make, message):
    with pytest.raises(ValueError, match=message):
        mezzo.initialize(make())


def test_distributed_data_parallel_must_come_after_initialize():
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        with pytest.raises(ValueError, match="call initialize first"):
            mezzo.initialize(nn.parallel.DistributedDataParallel(mlp()))
    finally:
        torch.distributed.destroy_process_group()


def goes_on_like_an_undisturbed_run(model, optimizer, **settings):
    undisturbed = prepared(mlp(), **settings)
    train(*undisturbed, range(4))
    train(model, optimizer, range(2, 4))
    assert_identical(snapshot(model, optimizer), snapshot(*undisturbed))
    assert mezzo.stats(optimizer) == mezzo.stats(undisturbed[1])


@pytest.mark.parametrize(
    "settings",
    [
        {"opt_level": "O1"},
        {"dtype": "fp16"},
        {"policy": mezzo.Policy(fp32=["gelu"])},
        {"max_grad_norm": 1},
        {"loss_scale": 2},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.parametrize("with_optimizer", [True, False])
def test_a_second_initialize_with_other_settings(settings, with_optimizer):
    model, optimizer = prepared(mlp())
    train(model, optimizer, range(2))
    with pytest.raises(ValueError, match=f"already initialized with.* {next(iter(settings))}"):
        mezzo.initialize(model, optimizer if with_optimizer else None, **settings)
    goes_on_like_an_undisturbed_run(model, optimizer)


def plain_backward(loss, optimizer):
    loss.backward()


def backward_on_the_wrong_tensor(loss, optimizer):
    with mezzo.scale_loss(loss, optimizer):
        loss.backward()


def one_loss_of_two_unscaled(loss, optimizer):
    loss.backward(retain_graph=True)
    backward(loss, optimizer)


@pytest.mark.parametrize(
    "mistake", [plain_backward, backward_on_the_wrong_tensor, one_loss_of_two_unscaled]
)
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_backward_without_the_scale_in_fp16(mistake, opt_level):
    settings = {"opt_level": opt_level, "dtype": "fp16"}
    model, optimizer = prepared(mlp(), **settings)
    train(model, optimizer, range(2))
    mistake(loss_of(model), optimizer)
    with pytest.raises(RuntimeError, match=r"not scaled.*scale_loss"):
        optimizer.step()
    optimizer.zero_grad()
    goes_on_like_an_undisturbed_run(model, optimizer, **settings)


def checkpoint_of(model):
    model, optimizer = prepared(model, lr=0.5)
    train(model, optimizer, range(1))
    return optimizer.state_dict()


def with_extras(**changes):
    stored = checkpoint_of(mlp())
    stored["mezzo"].update(changes)
    return stored


BAD_CHECKPOINTS = {
    r"shape \(17, 8\)": lambda: checkpoint_of(mlp(width=17)),
    r"shape \(18, 8\)": lambda: {
        k: v for k, v in checkpoint_of(mlp(width=18)).items() if k != "mezzo"
    },
    r"groups of \[2\]": lambda: checkpoint_of(mlp()[:1].append(nn.AdaptiveAvgPool1d(4))),
    "version 3.*upgrade mezzo": lambda: with_extras(version=3),
    "loss scaler is damaged": lambda: with_extras(scale=-1.0),
    "entry.* is damaged": lambda: with_extras(masters={0: None}),
    "no such parameter": lambda: with_extras(masters={99: torch.ones(1)}),
    "not an optimizer's state dict": lambda: mlp().state_dict(),
}


@pytest.mark.parametrize("message", BAD_CHECKPOINTS)
def test_an_optimizers_checkpoint_that_does_not_fit(message):
    model, optimizer = prepared(mlp())
    train(model, optimizer, range(2))
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(BAD_CHECKPOINTS[message]())
    goes_on_like_an_undisturbed_run(model, optimizer)


def test_a_models_checkpoint_of_another_shape():
    model, optimizer = prepared(mlp())
    train(model, optimizer, range(2))
    with pytest.raises(RuntimeError, match=r"size mismatch for 3\.bias"):
        model.load_state_dict(mlp(seed=1).state_dict() | {"3.bias": torch.ones(5)})
    goes_on_like_an_undisturbed_run(model, optimizer)


def test_a_weight_that_was_resized_under_its_optimizer():
    model, optimizer = prepared(mlp())
    train(model, optimizer, range(1))
    model[3].bias.data = torch.ones(1, dtype=torch.bfloat16)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match="make a new optimizer"):
        optimizer.step()
    assert_identical(snapshot(model, optimizer), before)
    model.zero_grad()
    model, optimizer = prepared(model, torch.optim.SGD, lr=1)
    step(model[3].bias.sum(), optimizer)
    assert model[3].bias.item() == 0


def test_an_optimizer_that_was_never_initialized():
    with pytest.raises(ValueError, match=r"call mezzo\.initialize"):
        mezzo.stats(torch.optim.SGD(mlp().parameters()))


def test_copying_an_optimizer_whole():
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(prepared(mlp())[1])


def test_a_checkpoint_past_fp16s_range_loads_nothing():
    model = mezzo.initialize(mlp(), dtype="fp16")
    with pytest.raises(ValueError, match=r'"3\.bias" reaches'):
        model.load_state_dict(mlp(seed=1).state_dict() | {"3.bias": torch.full((4,), 1e5)})
    assert_identical(mezzo.fp32_state_dict(model), mlp().state_dict())


def test_two_models_with_other_settings_that_share_a_module():
    shared = nn.Identity()
    first, second = (nn.Sequential(nn.Linear(2, 2), shared) for _ in "ab")
    mezzo.initialize(first)
    with pytest.raises(ValueError, match=r'Identity at "1" .* an instance of its own'):
        mezzo.initialize(second, dtype="fp16")
    second[1] = nn.Identity()
    assert mezzo.initialize(second, dtype="fp16")[0].weight.dtype == torch.float16
