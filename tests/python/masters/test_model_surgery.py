"""A model that is cast, resized, reparametrized, tied, hooked or copied keeps its masters."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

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
    step,
    through_a_file,
    train,
)

pytestmark = pytest.mark.usefixtures("device")


def test_widening_a_model_gives_its_masters(dtype):
    model = mezzo.initialize(mlp(), dtype=dtype)
    assert_identical(model.float().state_dict(), mlp().state_dict())


def test_a_layer_that_widens_itself_during_inference_keeps_its_masters(dtype):
    class Router(nn.Linear):
        def forward(self, x):
            return super(Router, self.float()).forward(x)

    model = Router(8, 4)
    expected = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        mezzo.initialize(model, dtype=dtype).eval()(seeded(2, 8))
    assert_identical(model.state_dict(), expected)


def test_rows_that_are_copied_into_a_larger_table_keep_their_masters(dtype):
    table = mezzo.initialize(nn.Embedding.from_pretrained(seeded(6, 4), freeze=False), dtype=dtype)
    larger = nn.Embedding(8, 4, dtype=dtype)
    added = larger.weight[6:].detach().float()
    larger.weight.data[:6] = table.weight.data
    table.weight.data = larger.weight.data
    assert_identical(mezzo.fp32_state_dict(table)["weight"], torch.cat([seeded(6, 4), added]))


REPARAMETRIZED = {
    "spectral": (
        parametrizations.spectral_norm,
        lambda m: parametrize.remove_parametrizations(m, "weight"),
    ),
    "weight norm": (
        parametrizations.weight_norm,
        lambda m: parametrize.remove_parametrizations(m, "weight"),
    ),
    "old spectral": (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
    "pruned": (
        lambda m: prune.l1_unstructured(m, "weight", 0.5),
        lambda m: prune.remove(m, "weight"),
    ),
}


@pytest.mark.parametrize(("apply", "remove"), REPARAMETRIZED.values(), ids=REPARAMETRIZED)
def test_removing_a_parametrization_leaves_what_fp32_would(apply, remove, dtype):
    torch.manual_seed(0)
    plain = apply(nn.Linear(8, 8)).eval()
    torch.manual_seed(0)
    model = mezzo.initialize(apply(nn.Linear(8, 8)).eval(), dtype=dtype)
    for each in (plain, model):
        remove(each)
    torch.testing.assert_close(mezzo.fp32_state_dict(model), plain.state_dict(), rtol=1e-5, atol=0)


def test_training_and_inference_read_the_16_bit_values(dtype):
    def build():
        return Weight(seeded(1, 8), lambda weight, x: (x + weight).float() * weight.float())

    model, loaded = (mezzo.initialize(build(), dtype=dtype) for _ in "ab")
    loaded.weight.data.zero_()
    loaded.load_state_dict(through_a_file(model.state_dict()))
    x = seeded(1, 8, seed=1)
    assert not mezzo.fp32_state_dict(loaded)["weight"].equal(seeded(1, 8))
    assert_identical(model(x), loaded(x))
    with torch.no_grad():
        assert_identical(model.eval()(x), loaded.eval()(x))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("born", [torch.float32, torch.bfloat16])
def test_parameters_in_the_same_memory_stay_there_and_both_take_their_steps(kind, born):
    def autoencoder(dtype):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 8)).to(born).to(dtype)
        model[1].weight = nn.Parameter(model[0].weight.detach().t())
        return model, kind(model.parameters(), lr=0.01)

    plain, (model, optimizer) = autoencoder(torch.float32), mezzo.initialize(*autoencoder(born))
    start, x = plain[0][0].weight.detach().clone(), seeded(32, 8)
    for _ in range(10):
        step(F.mse_loss(model(x), x), optimizer)
        F.mse_loss(plain[0](x), x).backward()
        plain[1].step()
        plain[1].zero_grad()
    assert_identical(model[1].weight.t(), model[0].weight)
    assert relative_error(model[0].weight - start, plain[0][0].weight - start) < 0.03


def test_16_bit_weights_that_were_put_in_one_memory_later_are_refused():
    model, optimizer = prepared(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    model[1].weight.data = model[0].weight.data
    backward(model(seeded(4, 8)).sum(), optimizer)
    with pytest.raises(RuntimeError, match=r"share their memory.*before initialize"):
        optimizer.step()


def test_frozen_frequencies_are_not_rounded(dtype):
    def fourier():
        model = Weight(seeded(16) * 16, lambda weight, t: torch.sin(t[:, None] * weight * 6.28))
        return model.requires_grad_(False)

    times = seeded(32, seed=1) * 5
    assert_identical(mezzo.initialize(fourier(), dtype=dtype)(times), fourier()(times))


def test_a_hook_may_return_fp32_and_sees_no_loss_scale(dtype):
    mask, gradients = torch.ones(16, 8).tril(), []
    for settings in ({"opt_level": "O0"}, {"dtype": dtype, "loss_scale": 256}):
        model = mlp()
        model[0].weight.register_hook(lambda gradient: gradient * mask)
        model, optimizer = prepared(model, **settings)
        model[3].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        backward(loss_of(model), optimizer)
        gradients.append([p.grad for p in mezzo.master_params(optimizer)])
    assert max(map(relative_error, *reversed(gradients))) < 0.03


def test_a_hook_cannot_hide_an_overflow():
    model, optimizer = prepared(Weight(torch.ones(2, 2)), dtype="fp16")
    model.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    step(model() * 4, optimizer)
    assert mezzo.stats(optimizer).skipped


@pytest.mark.parametrize("through", ["hook", "attribute"])
def test_a_model_that_its_own_weight_refers_to_is_collected(through):
    model, optimizer = prepared(mlp())
    if through == "hook":
        model[0].weight.register_hook(lambda _, kept=model: None)
    else:
        vars(model[0].weight)["owners"] = [model]
    train(model, optimizer, [0])
    reference = weakref.ref(model)
    del model, optimizer
    gc.collect()
    assert reference() is None


def test_a_shallow_copy_computes_with_its_own_attributes():
    model, optimizer = prepared(nn.Conv2d(1, 1, 1))
    strided = copy.copy(model)
    strided.stride = (2, 2)
    x = seeded(1, 1, 8, 8)
    assert_identical(strided(x), model(x)[..., ::2, ::2])
    del model
    before = strided.weight.float()
    step(strided(x).square().sum(), optimizer)
    assert not strided.weight.float().equal(before)


@pytest.mark.parametrize("shape", [(8, 8), (4, 8), (8, 4)], ids=str)
@pytest.mark.parametrize(
    "make", [lambda layer: nn.init.orthogonal_(layer.weight), parametrizations.orthogonal]
)
def test_a_16_bit_weight_can_be_made_orthogonal(make, shape, dtype):
    layer = mezzo.initialize(nn.Linear(*shape), dtype=dtype)
    make(layer)
    weight = layer.weight.detach().float()
    assert (torch.linalg.svdvals(weight) - 1).abs().max() < torch.finfo(dtype).eps
    x = seeded(3, shape[0])
    assert relative_error(layer(x), F.linear(x, weight, layer.bias.float())) < 0.02
