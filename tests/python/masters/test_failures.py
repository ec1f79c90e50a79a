"""Ctrl-C at any line, or no memory at any allocation, loses nothing.

The quick form of each sweep takes seeded strides through the points, and the slow one visits all.
"""

import copy
import functools
import random

import pytest
import torch
from torch import nn

import mezzo
from failures import interrupt, starve
from toys import (
    assert_identical,
    backward,
    loss_of,
    mlp,
    prepared,
    seeded,
    snapshot,
    through_a_file,
    train,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:state_dtype needs the fused step"),
    pytest.mark.parametrize("fail", [interrupt, starve]),
    pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)]),
]

SETTINGS = {
    "O1": {"opt_level": "O1"},
    "O2-bf16": {},
    "O2-fp16": {"dtype": "fp16", "loss_scale": 256},
    "O3": {"opt_level": "O3"},
    "O2-int8": {"state_dtype": "int8"},
}
levels = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


def sweep(attempt, fail, whole, stride):
    """`attempt` is given a function that runs a call with one failure. Returns their count."""
    draws, number, failures = random.Random(0), 1, []
    while all(failures):
        attempt(lambda call, number=number: failures.append(fail(call, number)))
        number += 1 if whole else draws.randint(1, 2 * stride if fail is interrupt else 3)
    return sum(failures)


def varied_model():
    """With a frozen layer, a hook, a gradient, and two weights in the same memory."""
    model = nn.Sequential(mlp(), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].requires_grad_(False)
    model[3].weight = nn.Parameter(model[2].weight.detach().t())
    model[0][0].weight.register_hook(lambda gradient: gradient / 2)
    model[0][0].bias.grad = seeded(16) / 100
    return model, torch.optim.AdamW(model.parameters())


def attributes(model, optimizer):
    return [sorted(vars(each)) for each in (*model.modules(), optimizer)]


@levels
def test_initialize_does_all_or_nothing(fail, whole, settings):
    plain = varied_model()
    reference = mezzo.initialize(*varied_model(), **settings)
    train(*reference, range(2))

    def attempt(run):
        model, optimizer = varied_model()
        run(lambda: mezzo.initialize(model, optimizer, **settings))
        if attributes(model, optimizer) == attributes(*plain):
            assert_identical(model.state_dict(), plain[0].state_dict())
            assert_identical(model[0][0].bias.grad, plain[0][0][0].bias.grad)
            assert_identical(loss_of(model), loss_of(plain[0]))
            mezzo.initialize(model, optimizer, **settings)
        train(model, optimizer, range(2))
        assert_identical(snapshot(model, optimizer), snapshot(*reference))

    failures = sweep(attempt, fail, whole, stride=60)
    assert failures > 2 or (fail is starve and settings == SETTINGS["O1"])


@levels
def test_restore_does_all_or_nothing(fail, whole, settings):
    def started():
        model, optimizer = prepared(mlp(), **settings)
        train(model, optimizer, [0])
        backward(loss_of(model), optimizer)
        return model, optimizer

    reference = mezzo.restore(*started())
    reference[1].step()

    def attempt(run):
        model, optimizer = started()
        before = attributes(model, optimizer)
        run(lambda: mezzo.restore(model, optimizer))
        if attributes(model, optimizer) == before:
            assert model[0].weight.dtype == started()[0][0].weight.dtype
            mezzo.restore(model, optimizer)
        assert attributes(model, optimizer) == attributes(*reference)
        optimizer.step()
        assert_identical(snapshot(model, optimizer), snapshot(*reference))

    sweep(attempt, fail, whole, stride=120)


@levels
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam], ids=["fused", "own"])
@pytest.mark.parametrize("earlier", [0, 1], ids=["first", "second"])
def test_a_step_leaves_each_weight_before_or_after_it(fail, whole, settings, kind, earlier):
    def started():
        model, optimizer = prepared(mlp(), kind, **settings)
        train(model, optimizer, range(earlier))
        backward(loss_of(model, 1), optimizer)
        return model, optimizer

    reference, stepper = started()
    before = mezzo.fp32_state_dict(reference)
    stepper.step()
    after = mezzo.fp32_state_dict(reference)

    def attempt(run):
        model, optimizer = started()
        run(optimizer.step)
        left = mezzo.fp32_state_dict(model)
        for name, weight in model.named_parameters():
            if weight.dtype != torch.float32 or kind is torch.optim.AdamW:
                assert left[name].equal(before[name]) or left[name].equal(after[name]), name
        held = optimizer.param_groups[0]["params"]
        assert list(map(id, held)) == list(map(id, model.parameters()))
        assert set(optimizer.state) <= set(held)
        # torch's own step leaves half an entry behind if it fails as it makes one.
        for weight in [
            w for w in held if len(optimizer.state.get(w, ())) < 4 and kind.__name__ == "NAdam"
        ]:
            optimizer.state.pop(weight, None)
        model[0].requires_grad_(False)
        optimizer.zero_grad()
        train(model, optimizer, [2])
        for name, value in mezzo.fp32_state_dict(model).items():
            assert value.isfinite().all()
            assert value.equal(left[name]) == name.startswith("0."), name

    sweep(attempt, fail, whole, stride=25)


@levels
def test_an_optimizers_checkpoint_is_loaded_whole_or_not_at_all(fail, whole, settings):
    def trained(seeds):
        model, optimizer = prepared(mlp(), **settings)
        train(model, optimizer, seeds)
        return model, optimizer

    source = trained(range(3))
    weights, stored = through_a_file([each.state_dict() for each in source])
    before = snapshot(*trained([5]))
    train(*source, [3])

    def attempt(run):
        model, optimizer = trained([5])
        run(lambda: optimizer.load_state_dict(stored))
        if optimizer.state[model[0].weight]["step"] == 1:
            assert_identical(snapshot(model, optimizer), before)
            optimizer.load_state_dict(stored)
        model.load_state_dict(weights)
        train(model, optimizer, [3])
        assert_identical(snapshot(model, optimizer), snapshot(*source))

    sweep(attempt, fail, whole, stride=40)


@pytest.mark.parametrize("narrow", [False, True], ids=["fp32", "16-bit"])
def test_loading_a_model_leaves_each_weight_old_or_new(fail, whole, dtype, narrow):
    old, new = mlp().state_dict(), mlp(seed=1).state_dict()
    stored = {name: value.to(dtype) for name, value in new.items()} if narrow else new
    new = {name: value.float() for name, value in stored.items()}

    def attempt(run):
        model = mezzo.initialize(mlp(), dtype=dtype)
        run(functools.partial(model.load_state_dict, stored))
        for name, value in mezzo.fp32_state_dict(model).items():
            assert value.equal(old[name]) or value.equal(new[name]), name

    sweep(attempt, fail, whole, stride=10)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_export_leaves_the_model_as_it_was(fail, whole, tmp_path, monkeypatch):
    model, optimizer = prepared(mlp())
    train(model, optimizer, [0])
    twin = copy.deepcopy(model)
    before, names = snapshot(model, optimizer), attributes(model, optimizer)
    weights = list(map(id, model.parameters()))
    x, path = seeded(2, 8), tmp_path / "model.onnx"
    # One trace takes a second, and so stands for all.
    program = torch.onnx.export(mlp().eval(), (x,), verbose=False, optimize=False)
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: copy.copy(program))

    def attempt(run):
        run(lambda: mezzo.export(model, (x,), path, optimize=False))
        assert attributes(model, optimizer) == names
        assert list(map(id, model.parameters())) == weights
        assert model.training
        assert_identical(snapshot(model, optimizer), before)
        assert_identical(model(x), twin(x))

    sweep(attempt, fail, whole, stride=100)
