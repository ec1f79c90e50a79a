"""`apex.amp`: levels, gradients and checkpoints."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mezzo
from apex_toys import backward, fresh_amp, initialized, scales, step  # noqa: F401
from mezzo.apex import amp
from toys import FIXTURES, Weight, assert_identical, loss_of, mlp, relative_error, through_a_file

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def normed():
    return nn.Sequential(nn.Linear(8, 4), nn.LayerNorm(4), nn.BatchNorm1d(4))


@pytest.mark.parametrize(
    ("options", "weights", "product", "master", "scale"),
    [
        ({}, (F32, F32, F32), F16, F32, 65536),
        ({"opt_level": "O0"}, (F32, F32, F32), F32, F32, 1),
        ({"opt_level": "O2"}, (F16, F16, F32), F16, F32, 65536),
        ({"opt_level": "O3"}, (F16, F16, F16), F16, F16, 1),
        ({"patch_torch_functions": False}, (F32, F32, F32), F32, F32, 65536),
        ({"loss_scale": "128.0"}, (F32, F32, F32), F16, F32, 128),
        ({"max_loss_scale": 1024}, (F32, F32, F32), F16, F32, 1024),
        ({"opt_level": "O0", "loss_scale": "dynamic"}, (F32, F32, F32), F32, F32, 65536),
        ({"opt_level": "O0", "cast_model_type": F16}, (F16, F16, F16), F16, F16, 1),
        ({"opt_level": "O2", "cast_model_type": BF16}, (BF16, BF16, F32), BF16, BF16, 65536),
        ({"opt_level": "O2", "cast_model_type": False}, (F32, F32, F32), F32, F32, 65536),
        ({"opt_level": "O2", "keep_batchnorm_fp32": "False"}, (F16, F16, F16), F16, F32, 65536),
        ({"opt_level": "O2", "master_weights": False}, (F16, F16, F32), F16, F16, 65536),
        ({"opt_level": "O3", "keep_batchnorm_fp32": "True"}, (F16, F16, F32), F16, F16, 1),
        ({"opt_level": "O3", "master_weights": True}, (F16, F16, F16), F16, F32, 1),
    ],
    ids=str,
)
def test_levels_and_overrides_set_the_types(options, weights, product, master, scale):
    model = normed()
    plain = copy.deepcopy(model)
    model, optimizer = initialized(model, **options)
    assert scales() == [(scale, 0)]
    assert amp._amp_state.opt_properties.opt_level == options.get("opt_level", "O1")
    assert tuple(layer.weight.dtype for layer in model) == weights
    assert next(amp.master_params(optimizer)).dtype == master
    assert {value.dtype for value in model.state_dict().values()} == {F32, torch.int64}
    products = []
    model[0].register_forward_hook(lambda module, args, output: products.append(output.dtype))
    x = torch.randn(32, 8).half()
    for inputs in (x, x.float()):
        output = model(inputs)
        assert output.dtype == F32
        assert relative_error(output, plain(x.float())) < (2e-2 if product == BF16 else 3e-3)
    assert products == [product, product]
    backward(loss_of(model) / 16, optimizer)
    (loss_of(plain) / 16).backward()
    error = relative_error(model[0].weight.grad, plain[0].weight.grad)
    assert error < (5e-2 if product == BF16 else 1e-2)


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_float64_inputs_are_taken_where_the_model_is_cast(level):
    model = amp.initialize(nn.Bilinear(2, 2, 1), opt_level=level, verbosity=0)
    x = torch.randn(3, 2)
    assert_identical(model(x.double(), input2=x.double()), model(x, x))


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_outputs_take_the_type_that_is_asked_for(level):
    model = amp.initialize(mlp(), opt_level=level, cast_model_outputs=F16, verbosity=0)
    assert model(torch.randn(2, 8)).dtype == F16


def test_a_method_may_mix_the_outputs_of_layers_with_weights_at_o2():
    def tied_logits(model):
        return F.linear(model[0](torch.arange(4)), model[0].weight)

    plain = nn.Sequential(nn.Embedding(4, 8))
    model = amp.initialize(copy.deepcopy(plain), opt_level="O2", verbosity=0)
    for twin in (model, copy.deepcopy(model), through_a_file(model, weights_only=False)):
        assert relative_error(tied_logits(twin), tied_logits(plain)) < 2e-3
        assert twin(torch.arange(4)).dtype == F32


def test_the_result_has_the_shape_of_the_arguments(capsys):
    models = [mlp(), mlp()]
    optimizers = [torch.optim.SGD(model.parameters()) for model in models]
    assert amp.initialize(models, verbosity=0) == models
    assert amp.initialize(models, [], verbosity=0) == (models, [])
    assert amp.initialize(models, optimizers[0], verbosity=0) == (models, optimizers[0])
    assert not capsys.readouterr().out
    assert amp.initialize(models[1], optimizers[1:]) == (models[1], optimizers[1:])
    assert "opt_level=O1" in capsys.readouterr().out


def test_when_disabled_every_call_leaves_plain_pytorch():
    (model, optimizer), plain = initialized(mlp(), enabled=False, opt_level="O2"), mlp()
    step(loss_of(model), optimizer)
    loss_of(plain).backward()
    torch.optim.SGD(plain.parameters(), lr=1e-2).step()
    assert_identical(list(amp.master_params(optimizer)), list(plain.parameters()))
    amp.load_state_dict(amp.state_dict())
    assert not amp.state_dict()


def test_a_later_call_without_optimizers_leaves_the_run_alone():
    model, optimizer = initialized(mlp(), num_losses=2)
    backward(loss_of(model) * math.inf, optimizer, loss_id=1)
    amp.initialize(mlp(), opt_level="O3", verbosity=0)
    amp.initialize(mlp(), enabled=False)
    backward(loss_of(model), optimizer, loss_id=1)
    assert scales() == [(65536, 0), (32768, 1)]
    assert amp.half_function(lambda x: x.dtype)(torch.ones(1)) == F16


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"opt_level": "02"}, RuntimeError, "the letter O"),
        ({"master_weights": True}, RuntimeError, "master_weights=True does not go with O1"),
        ({"keep_batchnorm_fp32": "True"}, RuntimeError, "keep_batchnorm_fp32"),
        ({"cast_model_type": F16}, RuntimeError, "cast_model_type"),
        ({"opt_level": "O2", "patch_torch_functions": True}, RuntimeError, "only with"),
        ({"opt_level": "O2", "keep_batchnorm_fp32": "yes"}, ValueError, "True, False or None"),
        ({"opt_level": "O2", "cast_model_type": torch.int8}, ValueError, "torch.float16"),
        ({"opt_level": "O2", "loss_scale": "big"}, ValueError, "dynamic"),
        ({"opt_level": "O2", "loss_scale": 0}, ValueError, "positive"),
        ({"opt_level": "O2", "num_losses": 0}, ValueError, "num_losses"),
        ({"opt_level": "O2", "min_loss_scale": 2**25}, ValueError, "above max_loss_scale"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named_and_changes_nothing(options, error, message):
    model = mlp()
    with pytest.raises(error, match=message):
        initialized(model, **options)
    assert_identical(model(torch.ones(8)), mlp()(torch.ones(8)))
    assert not amp.state_dict()


def test_calls_out_of_order_say_what_to_do():
    model = mlp()
    stranger = torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match=r"call amp\.initialize"):
        backward(loss_of(model), stranger)
    with pytest.raises(RuntimeError, match=r"call amp\.initialize"):
        amp.load_state_dict({})
    model, optimizer = initialized(model)
    with pytest.raises(ValueError, match=r"pass it to amp\.initialize"):
        backward(loss_of(model), stranger)
    with pytest.raises(IndexError, match="num_losses=1"):
        backward(loss_of(model), optimizer, loss_id=1)
    other = mlp()
    with pytest.raises(ValueError, match=r"mezzo\.scale_loss"):
        amp.initialize(*mezzo.initialize(other, torch.optim.SGD(other.parameters())))


def tiny_gradients(level):
    """Each pass adds 2**-30, which is far below fp16's smallest number."""
    model = Weight(torch.zeros(2, 2), lambda weight: weight.sum() * 2**-30)
    optimizer = torch.optim.SGD(model.parameters(), lr=2**30)
    return amp.initialize(model, optimizer, opt_level=level, verbosity=0)


VIEWS = {
    "master_params": lambda model, optimizer: list(amp.master_params(optimizer)),
    "param_groups": lambda model, optimizer: optimizer.param_groups[0]["params"],
    "parameters": lambda model, optimizer: list(model.parameters()),
}


@pytest.mark.parametrize("kept", [False, True], ids=["asked anew", "kept"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_gradients_are_true_on_exit_and_edits_to_them_count(level, view, kept):
    model, optimizer = tiny_gradients(level)
    first = view(model, optimizer)
    for _ in range(2):
        for expected in (1, 1.5):
            backward(model(), optimizer)
            (tensor,) = first if kept else view(model, optimizer)
            assert tensor.grad.unique().tolist() == [expected * 2**-30]
            tensor.grad.data.mul_(0.5)
        optimizer.step()
        model.zero_grad()
    assert model.weight.unique().tolist() == [-1.5]


def test_a_step_uses_up_the_gradients_of_masters():
    model, optimizer = tiny_gradients("O2")
    for _ in range(3):
        backward(model(), optimizer)
        optimizer.step()
    assert model.weight.unique().tolist() == [-3]


def test_a_pass_that_raises_keeps_the_earlier_gradients():
    model, optimizer = tiny_gradients("O2")
    backward(model(), optimizer)
    with pytest.raises(MemoryError), amp.scale_loss(model(), optimizer):
        raise MemoryError
    assert (model.weight.grad.unique().tolist(), scales()) == ([2**-30], [(65536, 1)])


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_gradient_with_a_graph_has_a_true_gradient_too(level):
    model = Weight(torch.ones(1, 1), lambda weight: weight.pow(3).sum())
    model, optimizer = initialized(model, opt_level=level, loss_scale=8)
    for _ in range(2):
        with amp.scale_loss(model(), optimizer) as scaled:
            scaled.backward(create_graph=True)
    (second,) = torch.autograd.grad(model.weight.grad, model.weight)
    assert (model.weight.grad.item(), second.item()) == (2 * 3, 2 * 6)


def gan(**options):
    """The generator's loss also reaches the critic, whose optimizer it does not name."""
    generator, critic = models = [mlp(0), nn.Linear(4, 1)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    amp.initialize(models, optimizers, num_losses=3, loss_scale=128, verbosity=0, **options)
    for noise in torch.randn(5, 16, 8):
        fake = generator(noise)
        critic.zero_grad()
        backward(F.softplus(-critic(noise[:, :4] + 1)).mean(), optimizers[1], loss_id=0)
        backward(F.softplus(critic(fake.detach())).mean(), optimizers[1], loss_id=1)
        optimizers[1].step()
        generator.zero_grad()
        backward(F.softplus(-critic(fake)).mean(), optimizers[0], loss_id=2)
        optimizers[0].step()
    return [model.state_dict() for model in models]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_gan_trains_as_in_fp32(level):
    torch.testing.assert_close(gan(opt_level=level), gan(enabled=False), rtol=0, atol=3e-4)


def test_a_weight_in_two_optimizers_is_unscaled_once():
    model = Weight(torch.zeros(2, 2), lambda weight: weight.sum() / 8)
    optimizers = [torch.optim.SGD(model.parameters(), lr=1) for _ in range(2)]
    amp.initialize(model, optimizers, opt_level="O2", verbosity=0)
    for _ in range(2):
        backward(model(), optimizers)
    assert model.weight.grad.unique().tolist() == [0.25]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_sparse_gradients_and_groups_that_come_later(level):
    model = nn.ModuleList([nn.Embedding(4, 2, sparse=True), nn.Embedding(4, 2)])
    optimizer = torch.optim.SGD(model[0].parameters(), lr=1)
    amp.initialize(model, optimizer, opt_level=level, verbosity=0)
    optimizer.add_param_group({"params": model[1].parameters()})
    expected = {key: value.clone() for key, value in model.state_dict().items()}
    for _ in range(2):
        backward(sum(table(torch.tensor([1])).sum() for table in model) / 8, optimizer)
    optimizer.step()
    for value in expected.values():
        value[1] -= 0.25
    assert_identical(dict(model.state_dict()), expected)


def test_binary_cross_entropy_runs_in_fp32():
    model = Weight(torch.zeros(1, 1), lambda w: F.binary_cross_entropy(w.sigmoid(), w.detach()))
    assert amp.initialize(model, opt_level="O2", verbosity=0)().item() == pytest.approx(math.log(2))


def test_the_state_dict_at_o2_holds_the_masters_and_keeps_ties():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Sequential(nn.Linear(4, 4, bias=False)))
    model[1][0].weight = model[0].weight
    expected = model[0].weight.detach().clone()
    amp.initialize(model, opt_level="O2", verbosity=0)
    for twin in (model, copy.deepcopy(model), through_a_file(model, weights_only=False)):
        stored = twin.state_dict()
        assert stored["0.weight"] is stored["1.0.weight"]
        assert_identical([stored["0.weight"], twin[1].state_dict()["0.weight"]], [expected] * 2)
    assert_identical(mezzo.fp32_state_dict(model)["0.weight"], expected)
    assert model.state_dict(keep_vars=True)["0.weight"] is model[0].weight


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_a_resumed_run_equals_the_unbroken_one(level):
    def start(seed):
        return initialized(mlp(seed), torch.optim.Adam, opt_level=level, loss_scale="dynamic")

    def finish(model, optimizer):
        for seed in range(3):
            step(loss_of(model, seed), optimizer)
        return model.state_dict(), amp.state_dict()

    model, optimizer = start(0)
    step(loss_of(model) * math.inf, optimizer)
    finish(model, optimizer)
    stored = through_a_file([part.state_dict() for part in (model, optimizer, amp)])
    expected = finish(model, optimizer)
    model, optimizer = start(1)
    for part, state in zip((model, optimizer, amp), stored, strict=True):
        part.load_state_dict(state)
    assert_identical(finish(model, optimizer), expected)


def test_the_scales_are_stored_in_apexs_format(capsys):
    stored = {
        "loss_scaler0": {"loss_scale": 512.0, "unskipped": 7},
        "loss_scaler1": {"loss_scale": 0.25, "unskipped": 1999},
    }
    initialized(mlp(), num_losses=2)
    amp.load_state_dict(stored)
    assert amp.state_dict() == stored
    initialized(mlp())
    amp.load_state_dict(stored)
    assert scales() == [(512, 7)]
    assert "2 loss scales, for 1 losses" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("entry", "error"),
    [
        ({"state": {}}, RuntimeError),
        ({"loss_scaler1": {"loss_scale": 0.0, "unskipped": 0}}, ValueError),
        ({"loss_scaler1": {"loss_scale": math.nan, "unskipped": 0}}, ValueError),
        ({"loss_scaler1": {"loss_scale": 2.0, "unskipped": -1}}, ValueError),
        ({"loss_scaler1": None}, ValueError),
    ],
    ids=str,
)
def test_a_damaged_checkpoint_loads_nothing(entry, error):
    initialized(mlp(), num_losses=2)
    with pytest.raises(error, match="Nothing was loaded"):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0, "unskipped": 1}} | entry)
    assert scales() == [(65536, 0)] * 2


def test_a_stored_run_and_a_model_that_was_pickled_whole_still_open():
    """It holds an overflow, then three Adam steps of 1e-3 from weights of 1."""
    stored = torch.load(FIXTURES / "apex_v1.pt", weights_only=False)["amp"]
    model, optimizer = initialized(nn.Linear(1, 1, bias=False), torch.optim.Adam, opt_level="O2")
    for name, part in {"model": model, "optimizer": optimizer, "amp": amp}.items():
        part.load_state_dict(stored[name])
    step(model(torch.ones(1)).sum(), optimizer)
    assert scales() == [(32768, 4)]
    assert model.state_dict()["weight"].item() == pytest.approx(0.996, abs=1e-6)
    assert stored["whole"].state_dict()["weight"].item() == pytest.approx(0.997, abs=1e-6)
    assert stored["whole"](torch.ones(1).double()).item() == pytest.approx(0.997, abs=5e-4)
