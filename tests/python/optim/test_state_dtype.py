"""`state_dtype`, against plain PyTorch in fp32 on the same gradients."""

import copy
import functools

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
    relative_error,
    seeded,
    snapshot,
    step,
    through_a_file,
    train,
)

pytestmark = pytest.mark.usefixtures("device")

FUSED = {
    "AdamW": optim.AdamW,
    "SGD": functools.partial(optim.SGD, momentum=0.9, nesterov=True),
    "Adagrad": functools.partial(optim.Adagrad, initial_accumulator_value=0.01),
    "RMSprop": functools.partial(optim.RMSprop, momentum=0.5),
}
STORED = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.uint8}


def moment_types(optimizer):
    moments = (v for entry in optimizer.state.values() for k, v in entry.items() if k != "step")
    return {(each["codes"] if isinstance(each, dict) else each).dtype for each in moments}


def beside_fp32(gradients, optimizer_type=optim.AdamW, **settings):
    """Weights that start at zero after a step on each gradient: mezzo's, and plain PyTorch's."""
    start = torch.zeros_like(gradients[0])
    model, optimizer = prepared(Weight(start.clone()), optimizer_type, **settings)
    twin = nn.Parameter(start)
    oracle = optimizer_type([twin], lr=1e-2)
    for gradient in gradients:
        model.weight.grad = gradient.to(model.weight.dtype)
        twin.grad = model.weight.grad.float()
        optimizer.step()
        oracle.step()
    assert moment_types(optimizer) == {STORED[settings["state_dtype"]]}
    return mezzo.fp32_state_dict(model)["weight"], twin.detach()


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("shape", [(), (127,), (3, 43), (33, 125)], ids=str)
@pytest.mark.parametrize(
    ("state_dtype", "error"), [("fp32", 1e-6), ("bf16", 2**-8), ("int8", 2**-3)]
)
def test_weights_follow_fp32_within_one_rounding_of_the_state(name, shape, state_dtype, error):
    gradients = [seeded(*shape, seed=seed) + 1 for seed in range(8)]
    assert relative_error(*beside_fp32(gradients, FUSED[name], state_dtype=state_dtype)) < error


@pytest.mark.parametrize("state_dtype", STORED)
@pytest.mark.parametrize("opt_level", ["O0", "O1", "O2", "O3"])
def test_each_level_takes_each_type(opt_level, state_dtype, dtype):
    settings = {"opt_level": opt_level, "dtype": dtype, "loss_scale": 64}
    model, optimizer = prepared(mlp(), state_dtype=state_dtype, **settings)
    plain = mlp()
    oracle = optim.AdamW(plain.parameters(), 1e-2)
    for seed in range(10):
        step(loss_of(model, seed), optimizer)
        loss_of(plain, seed).backward()
        oracle.step()
        oracle.zero_grad()
    assert moment_types(optimizer) == {STORED[state_dtype]}
    assert loss_of(model).item() == pytest.approx(loss_of(plain).item(), rel=0.03)


@pytest.mark.parametrize("size", [1, 1e-7])
def test_gradients_of_very_different_sizes_in_one_block_each_get_their_step(size):
    sizes = size * torch.logspace(0, -4, 128).repeat(4)
    gradients = [(seeded(512, seed=seed) + 1) * sizes for seed in range(200)]
    adam = functools.partial(optim.Adam, eps=1e-16)
    ours, theirs = beside_fp32(gradients, adam, state_dtype="int8")
    assert (ours / theirs).mean().item() == pytest.approx(1, abs=0.02)
    assert 0.6 < (ours / theirs).min() < (ours / theirs).max() < 1.5


def test_rare_and_tiny_rows_beside_busy_ones_never_take_a_larger_step():
    """Eight rows share each block. One is always used, and one never."""
    sizes = torch.tensor([1e3, 1, 1e-2, 1e-5, 1e-7, 1e-12, 1e-25, 0]).repeat(8)[:, None]
    periods = torch.tensor([1, 7, 150, 50, 3, 20, 2, 1]).repeat(8)[:, None]
    gradients = [seeded(64, 16, seed=n).abs() * sizes * (n % periods == 0) for n in range(300)]
    adam = functools.partial(optim.Adam, eps=1e-20)
    ours, theirs = beside_fp32(gradients, adam, state_dtype="int8")
    assert (ours.abs() <= 2 * theirs.abs()).all()
    assert relative_error(ours[1::8], theirs[1::8]) < 2**-3


@pytest.mark.only_on("cpu")
def test_the_state_is_born_in_8_bits_and_loads_in_them():
    model, optimizer = prepared(
        Weight(torch.ones(128 * 999 + 1)), opt_level="O1", state_dtype="int8"
    )
    size = model.weight.numel()
    backward(model(), optimizer)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
        stored = optimizer.state_dict()
        optimizer.load_state_dict(stored)
    assert max(event.nbytes() for event in profile.profiler.kineto_results.events()) == size
    moment = stored["state"][0]["exp_avg"]
    assert (moment["codes"].nbytes, moment["scales"].nbytes) == (size, 4 * 1000)


def test_clipping_and_accumulation_reach_8_bit_moments(dtype):
    model = Weight(torch.zeros(400))
    model, optimizer = prepared(
        model, dtype=dtype, loss_scale=64, max_grad_norm=5, state_dtype="int8"
    )
    backward(model(), optimizer)
    step(model() * 2, optimizer)
    assert mezzo.stats(optimizer).grad_norm == pytest.approx(60)
    mezzo.restore(model, optimizer)
    state = optimizer.state[model.weight]
    torch.testing.assert_close(state["exp_avg"], torch.full([400], 0.1 * 0.25))
    torch.testing.assert_close(
        state["exp_avg_sq"], torch.full([400], 0.25**2) / 1000, rtol=1e-5, atol=0
    )
    model().backward()
    optimizer.step()


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("state_dtype", ["bf16", "int8"])
@pytest.mark.parametrize("opt_level", ["O1", "O2", "O3"])
def test_a_run_resumes_bit_for_bit_and_skips_without_a_trace(name, state_dtype, opt_level, dtype):
    settings = {"opt_level": opt_level, "dtype": dtype, "state_dtype": state_dtype}
    assert_resumes(lambda seed: prepared(mlp(seed, 37), FUSED[name], loss_scale=64, **settings))


def test_a_checkpoint_goes_from_one_kind_of_state_to_the_other_and_back():
    def loaded(source, state_dtype):
        _, optimizer = prepared(mlp(width=37), state_dtype=state_dtype)
        optimizer.load_state_dict(through_a_file(source.state_dict()))
        assert moment_types(optimizer) == {STORED[state_dtype]}
        return optimizer

    model, exact = prepared(mlp(width=37))
    train(model, exact, range(3))
    once = loaded(loaded(exact, "int8"), "fp32")
    twice = loaded(loaded(once, "int8"), "fp32")
    assert_identical(twice.state_dict()["state"], once.state_dict()["state"])
    for index, entry in exact.state_dict()["state"].items():
        for name, value in entry.items():
            underflow = value.abs().max().item() * 2**-15
            rounded = once.state_dict()["state"][index][name]
            torch.testing.assert_close(rounded, value, rtol=2**-4, atol=underflow)


@pytest.mark.parametrize("way", ["to", "load"])
def test_the_state_follows_a_weight_into_another_layout(way):
    sizes = 2.0 ** torch.arange(-20, 20, 2).view(1, 20, 1, 1).expand(3, 20, 8, 16)
    model, optimizer = prepared(Weight(torch.zeros(3, 20, 8, 16)), FUSED["SGD"], state_dtype="int8")
    model.weight.grad = sizes.bfloat16()
    optimizer.step()
    stored = copy.deepcopy(optimizer.state_dict())
    model.to(memory_format=torch.channels_last)
    if way == "load":
        optimizer.load_state_dict(stored)
    optimizer.zero_grad()
    step(model() * 0, optimizer)
    mezzo.restore(model, optimizer)
    momentum = optimizer.state[model.weight]["momentum_buffer"]
    torch.testing.assert_close(momentum[:, -8:], 0.9 * sizes[:, -8:])


@pytest.mark.only_on("cuda")
def test_the_state_follows_a_model_to_another_device_and_gives_the_same_bits():
    def run(devices):
        model, optimizer = prepared(Weight(seeded(5, 999)), state_dtype="int8")
        for seed, device in enumerate(devices):
            model.to(device).weight.grad = seeded(5, 999, seed=seed).bfloat16().to(device)
            optimizer.step()
        return snapshot(model, optimizer)

    assert_identical(run(["cuda", "cpu", "cuda", "cpu"]), run(["cpu"] * 4))


def test_a_later_group_and_a_later_optimizer_get_the_type_too():
    model = mezzo.initialize(mlp(), state_dtype=torch.int8)
    _, optimizer = mezzo.initialize(model, optim.AdamW(model[0].parameters()))
    train(model, optimizer, range(1))
    optimizer.add_param_group({"params": model[3].parameters()})
    train(model, optimizer, range(1))
    assert (len(optimizer.state), moment_types(optimizer)) == (4, {torch.uint8})
    with pytest.raises(ValueError, match="state_dtype='int8', not 'bf16'"):
        mezzo.initialize(model, optimizer, state_dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("optimizer_type", "reason", "stored"),
    [
        (optim.RAdam, "runs its own", torch.bfloat16),
        (optim.Adadelta, "runs its own", torch.float32),
        (functools.partial(optim.AdamW, amsgrad=True), "amsgrad", torch.bfloat16),
        (functools.partial(optim.RMSprop, centered=True), "centered", torch.float32),
    ],
)
def test_state_that_cannot_have_8_bits_is_wider_and_says_so_once(optimizer_type, reason, stored):
    model, optimizer = prepared(mlp(), optimizer_type, state_dtype="int8")
    with pytest.warns(UserWarning, match=f"{reason}.*leave state_dtype out") as warnings:
        train(model, optimizer, range(2))
    assert sum("state_dtype" in str(each.message) for each in warnings) == 1
    assert moment_types(optimizer) == {stored}
    with pytest.warns(UserWarning, match=reason):
        assert_resumes(lambda seed: prepared(mlp(seed), optimizer_type, state_dtype="int8"))


def unfused(seed):
    """Only the step can tell that the kernels cannot read this model's weight."""
    model, optimizer = prepared(mlp(seed), state_dtype="int8")
    model[0].bias.data = model[0].bias.data.repeat_interleave(2)[::2]
    return model, optimizer


@pytest.mark.filterwarnings("ignore:state_dtype needs the fused step")
def test_a_run_that_turns_out_not_to_be_fused_resumes_bit_for_bit():
    assert_resumes(unfused)


def test_an_own_step_between_fused_ones_goes_on_from_their_state():
    model, optimizer = prepared(Weight(torch.zeros(300)), optim.Adam, state_dtype="int8")
    step(model(), optimizer)
    model.weight.data = model.weight.data.repeat_interleave(2)[::2]
    with pytest.warns(UserWarning, match="runs its own"):
        step(model(), optimizer)
    model.weight.data = model.weight.data.contiguous()
    step(model(), optimizer)
    assert moment_types(optimizer) == {torch.uint8}
    assert model.weight.float().mean().item() == pytest.approx(-0.03, rel=0.01)


@pytest.mark.parametrize(
    "damage",
    [
        lambda moment: moment.update(scales=moment["scales"][1:]),
        lambda moment: moment.update(codes=moment["codes"].float()),
        lambda moment: moment.update(codes=moment["codes"].T),
        lambda moment: moment.pop("scales"),
    ],
)
def test_damaged_codes_are_refused_and_change_nothing(damage):
    model, optimizer = prepared(mlp(width=37), state_dtype="int8")
    train(model, optimizer, range(2))
    before, stored = snapshot(model, optimizer), copy.deepcopy(optimizer.state_dict())
    damage(stored["state"][0]["exp_avg"])
    with pytest.raises(ValueError, match=r"8-bit|has shape"):
        optimizer.load_state_dict(stored)
    assert_identical(snapshot(model, optimizer), before)


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_codes_that_a_plain_optimizer_has_loaded_are_never_taken_for_moments():
    source = prepared(mlp(), state_dtype="int8")
    train(*source, range(1))
    model = mlp()
    optimizer = optim.AdamW(model.parameters())
    optimizer.load_state_dict(source[1].state_dict())
    mezzo.initialize(model, optimizer, state_dtype="int8")
    with pytest.raises(ValueError, match="load it after the optimizer has been initialized"):
        train(model, optimizer, range(1))


def test_zeroing_each_tensor_of_the_state_resets_8_bit_moments_too():
    model, optimizer = prepared(mlp(), state_dtype="int8")
    train(model, optimizer, range(3))
    for entry in optimizer.state.values():
        for value in filter(torch.is_tensor, entry.values()):
            value.zero_()
    backward(loss_of(model, 7), optimizer)
    gradient = model[0].weight.grad.float()
    optimizer.step()
    mezzo.restore(model, optimizer)
    assert relative_error(optimizer.state[model[0].weight]["exp_avg"], 0.1 * gradient) < 0.05


def test_assigning_to_rows_of_an_8_bit_moment_is_refused():
    model, optimizer = prepared(mlp(), state_dtype="int8")
    train(model, optimizer, [0])
    optimizer.state[model[0].weight]["exp_avg"][torch.tensor([0, 1])] = 0
    with pytest.raises(ValueError, match="replace the whole moment by a tensor"):
        train(model, optimizer, [1])
