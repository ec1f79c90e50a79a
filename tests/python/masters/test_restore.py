import copy
import pickle

import pytest
import torch
from torch import nn

import mezzo
from toys import (
    assert_identical,
    backward,
    loss_of,
    mlp,
    prepared,
    run_python,
    step,
    train,
    true_gradients,
)

pytestmark = pytest.mark.usefixtures("device")


def plain_step(model, optimizer):
    loss_of(model, 7).backward()
    optimizer.step()
    optimizer.zero_grad()


def outline(holder):
    return {name: len(value) if "hooks" in name else None for name, value in vars(holder).items()}


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam])
@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_training_goes_on_as_that_of_plain_objects_with_the_masters(level, kind, dtype):
    model, optimizer = prepared(mlp(), kind, opt_level=level, dtype=dtype, loss_scale=256)
    train(model, optimizer, range(3))
    plain = mlp()
    plain.load_state_dict(mezzo.fp32_state_dict(model))
    twin = kind(plain.parameters())
    twin.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    weights = list(map(id, model.parameters()))
    assert mezzo.restore(model, optimizer) == (model, optimizer)
    assert list(map(id, model.parameters())) == weights
    plain_step(model, optimizer)
    plain_step(plain, twin)
    assert_identical(model.state_dict(), plain.state_dict())
    assert_identical(optimizer.state_dict()["state"], twin.state_dict()["state"])
    assert optimizer.state_dict().keys() == {"state", "param_groups"}
    assert list(map(outline, model.modules())) == list(map(outline, plain.modules()))
    assert outline(optimizer).keys() - {"_opt_called"} <= outline(twin).keys()
    assert b"mezzo" not in pickle.dumps((model, optimizer))


@pytest.mark.parametrize("settings", [{}, {"opt_level": "O1"}, {"grad_dtype": "fp32"}])
@pytest.mark.parametrize("clips", [False, True])
def test_waiting_gradients_become_true_ones(settings, clips, dtype):
    def started():
        model, optimizer = prepared(mlp(), dtype=dtype, loss_scale=256, **settings)
        backward(loss_of(model), optimizer)
        if clips:
            nn.utils.clip_grad_value_(mezzo.master_params(optimizer), 0.01)
        return model, optimizer

    model = mezzo.restore(started()[0])
    assert_identical([weight.grad for weight in model.parameters()], true_gradients(started()[1]))
    assert model.half()[0].weight.grad_dtype == torch.float16


def test_an_optimizer_that_is_left_out_is_restored_with_its_model():
    model, optimizer = prepared(mlp(), dtype="fp16")
    assert mezzo.restore([model]) == [model]
    plain_step(model, optimizer)
    with pytest.raises(ValueError, match="not initialized"):
        mezzo.stats(optimizer)


def test_the_users_own_hooks_and_methods_stay():
    model, calls = mlp(), []
    model[0].forward = lambda x, own=model[0].forward: calls.append("forward") or own(x)
    model.register_forward_hook(lambda *_: calls.append("module"))
    hook = lambda _: calls.append("gradient")  # noqa: E731
    model[0].weight.register_hook(hook)
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    mezzo.restore(*mezzo.initialize(model, optimizer))
    plain_step(model, optimizer)
    scheduler.step()
    assert calls == ["forward", "module", "gradient", "step"]
    assert list(model[0].weight._backward_hooks.values()) == [hook]


def test_a_model_that_was_rebuilt_since_is_restored_whole():
    model, optimizer = prepared(mlp(), dtype="fp16", loss_scale=256)
    temperature = nn.Parameter(torch.ones(()))
    backward(loss_of(model) * temperature, optimizer)
    expected = loss_of(model).detach()
    nn.utils.parametrizations.spectral_norm(model[0])
    model[3], model.precise = nn.Linear(16, 4), mezzo.fp32()
    mezzo.restore(model, optimizer)
    torch.testing.assert_close(temperature.grad, expected)
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float32}
    assert model.precise is not None
    plain_step(model, optimizer)


def test_a_restored_model_can_be_initialized_with_other_settings():
    model, optimizer = prepared(mlp(), dtype="fp16", loss_scale=256)
    train(model, optimizer, [0])
    masters = mezzo.fp32_state_dict(model)
    mezzo.initialize(*mezzo.restore(model, optimizer), dtype="bf16")
    assert_identical(mezzo.fp32_state_dict(model), masters)
    train(model, optimizer, [1])
    assert (model[0].weight.dtype, mezzo.stats(optimizer).loss_scale) == (torch.bfloat16, 1)


def test_one_of_two_models_that_shared_a_scale_can_leave():
    models = [mlp(), mlp(seed=1)]
    optimizers = [torch.optim.SGD(model.parameters()) for model in models]
    mezzo.initialize(models, optimizers, dtype="fp16", loss_scale=256)
    with pytest.raises(ValueError, match=r"also trains weights.*pass that model too"):
        mezzo.restore(models[0], optimizers)
    mezzo.restore(models[0], optimizers[0])
    loss_of(models[0]).backward()
    step(loss_of(models[1]), optimizers[1])
    assert [model[0].weight.dtype for model in models] == [torch.float32, torch.float16]


@pytest.mark.only_on("cpu")
def test_a_restored_model_loads_where_mezzo_is_not_imported(tmp_path):
    from mezzo.apex import amp

    model = mlp()
    model, optimizer = amp.initialize(
        model, torch.optim.Adam(model.parameters()), opt_level="O2", verbosity=0
    )
    torch.save(mezzo.restore(model, optimizer), tmp_path / "all.pt")
    code = "import sys, torch; torch.load('all.pt', weights_only=False); print(*sys.modules)"
    assert "mezzo" not in run_python(code, tmp_path).stdout
