"""Runs a forward pass under mezzo and in plain fp32, and compares the two."""

import copy

import torch
from torch import nn

import mezzo
from toys import backward, relative_error, true_gradients


class Formula(nn.Module):
    """Whatever forward pass a test needs, with two layers or the parts that it is given."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.layer, self.table = nn.Linear(16, 16), nn.Embedding(16, 16)
        for name, part in parts.items():
            setattr(self, name, part)

    @property
    def dtype(self):
        return self.layer.weight.dtype

    def forward(self, *inputs):
        return self.function(self, *inputs)


def _flat(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])


def assert_as_in_fp32(model, *inputs, loss=lambda y: y.square().mean(), wrap=None, **settings):
    """Of the output, with and without autograd, and of the gradients."""
    plain, model = copy.deepcopy(model), copy.deepcopy(model)
    expected = plain(*inputs)
    loss(expected).backward()
    optimizer = torch.optim.SGD(model.parameters())
    mezzo.initialize(model, optimizer, loss_scale=128, **settings)
    run = wrap(model) if wrap else model
    actual = run(*inputs)
    backward(loss(actual), optimizer)
    assert relative_error(actual, expected) < 0.02
    wanted = _flat(weight.grad for weight in plain.parameters())
    assert relative_error(_flat(true_gradients(optimizer)), wanted) < 0.04
    with torch.inference_mode():
        assert relative_error(model(*inputs), expected) < 0.02


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)
