"""Small models and loops for the tests."""

import contextlib
import copy
import io
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import mezzo

FIXTURES = Path(__file__).parents[2] / "fixtures"
REPOSITORY = Path(__file__).parents[3]


def mlp(seed=0, width=16):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, width), nn.LayerNorm(width), nn.GELU(), nn.Linear(width, 4))


class Weight(nn.Module):
    """One parameter, and whatever forward pass a test needs."""

    def __init__(self, values, forward=lambda weight: weight.sum()):
        super().__init__()
        self.weight = nn.Parameter(values)
        self.function = forward

    def forward(self, *args):
        return self.function(self.weight, *args)


def prepared(model, optimizer_type=torch.optim.AdamW, lr=1e-2, **settings):
    return mezzo.initialize(model, optimizer_type(model.parameters(), lr=lr), **settings)


def seeded(*shape, seed=0):
    """The same numbers on any device, without a draw from the global generator."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(torch.get_default_device())


def loss_of(model, seed=0):
    x = seeded(32, 8, seed=seed)
    return F.mse_loss(model(x), x[:, :4].sin())


def backward(loss, optimizers):
    with mezzo.scale_loss(loss, optimizers) as scaled:
        scaled.backward()


def step(loss, optimizer):
    backward(loss, optimizer)
    optimizer.step()
    optimizer.zero_grad()


def train(model, optimizer, seeds):
    for seed in seeds:
        step(loss_of(model, seed), optimizer)


def true_gradients(optimizer):
    return [
        None if p.grad is None else p.grad.float().clone() for p in mezzo.master_params(optimizer)
    ]


def snapshot(model, optimizer):
    """Everything that a step may change, but for the loss scaler."""
    state = copy.deepcopy(optimizer.state_dict()["state"])
    return {"model": mezzo.fp32_state_dict(model), "optimizer": state}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_resumes(make):
    """Bit for bit, after a skipped step that leaves no trace. `make` prepares a seed's run."""
    unbroken, resumed = make(seed=0), make(seed=1)
    train(*unbroken, range(3))
    before = snapshot(*unbroken)
    step(loss_of(unbroken[0]) * torch.inf, unbroken[1])
    assert_identical(snapshot(*unbroken), before)
    for source, target in zip(unbroken, resumed, strict=True):
        target.load_state_dict(through_a_file(source.state_dict()))
    train(*unbroken, range(3))
    train(*resumed, range(3))
    assert_identical(snapshot(*resumed), snapshot(*unbroken))


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def through_a_file(value, **load_options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **load_options)


@contextlib.contextmanager
def saved_tensors():
    """Yields the list of all that autograd saves meanwhile."""
    saved = []

    def pack(tensor):
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield saved


def run_python(code, cwd=None):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, cwd=cwd
    )
    assert result.returncode == 0, result.stderr
    return result
