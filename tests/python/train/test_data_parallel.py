"""On one device or none, a `DataParallel` only calls its module."""

import pytest
import torch
from torch import nn

import mezzo
from toys import assert_identical, mlp, prepared, train

# torch scatters the inputs with functions that only its CUDA build has.
pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.not_simulated]


def wrapped(module):
    return nn.DataParallel(module, device_ids=[0])


PLACES = {
    "root": wrapped,
    "inside": lambda model: nn.Sequential(model[:2], nn.Sequential(wrapped(model[2:]))),
    "twice": lambda model: wrapped(wrapped(model)),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_it_trains_exactly_as_its_module_does(place, level, dtype):
    def trained(model):
        model, optimizer = prepared(model, opt_level=level, dtype=dtype, loss_scale=256)
        train(model, optimizer, range(3))
        assert model(torch.ones(2, 8)).dtype == torch.float32
        return list(mezzo.fp32_state_dict(model).values())

    assert_identical(trained(PLACES[place](mlp())), trained(mlp()))
