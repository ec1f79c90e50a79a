"""Models that reach `amp.initialize` in 16 bits, or inside a `DataParallel`."""

import copy

import pytest
import torch
from torch import nn

import mezzo
from apex_toys import fresh_amp, initialized, step  # noqa: F401
from mezzo.apex import amp
from toys import loss_of, mlp, relative_error

LEVELS = pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])


def values(model):
    return torch.cat([weight.detach().float().flatten() for weight in model.parameters()])


def error_of_training(model, **options):
    """Of the change that a few steps make to the masters, against plain fp32."""
    plain, start = copy.deepcopy(model).float(), values(model)
    plain_optimizer = torch.optim.SGD(plain.parameters(), lr=1e-2)
    model, optimizer = initialized(model, loss_scale=128, **options)
    for seed in range(3):
        step(loss_of(model, seed), optimizer)
        plain_optimizer.zero_grad()
        loss_of(plain, seed).backward()
        plain_optimizer.step()
    masters = torch.cat([master.flatten() for master in mezzo.fp32_state_dict(model).values()])
    return relative_error(masters - start, values(plain) - start)


@LEVELS
def test_without_a_cast_each_weight_keeps_its_type_and_memory_and_trains(level, dtype):
    def facts():
        return [(w.dtype, w.data_ptr(), w.requires_grad) for w in model.parameters()]

    model = mlp()
    model[1:].to(dtype)
    model[3].bias.requires_grad_(False)
    before = facts()
    assert error_of_training(model, opt_level=level, cast_model_type=False) < 0.01
    assert facts() == before
    assert amp._amp_state.opt_properties.cast_model_type is False


@pytest.mark.parametrize("level", ["O0", "O2", "O3"])
def test_without_a_cast_each_layer_computes_in_its_own_type(level, dtype):
    class Halves(nn.Sequential):
        def forward(self, x):
            wide = self[0](x)
            return wide.dtype, self[1](wide.to(dtype)).dtype

    model = Halves(nn.Linear(4, 4), nn.Linear(4, 4, dtype=dtype))
    expected = model(torch.ones(4))
    amp.initialize(model, opt_level=level, cast_model_type=False, verbosity=0)
    assert model(torch.ones(4)) == expected


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_data_parallel_inside_trains_as_in_fp32(level):
    model = nn.Sequential(nn.DataParallel(mlp()), nn.Linear(4, 4))
    assert 0 < error_of_training(model, opt_level=level) < 0.01
