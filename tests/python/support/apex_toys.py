"""What the tests of the apex drop-in share."""

import pytest
import torch

from mezzo.apex import _casts, amp


@pytest.fixture(autouse=True)
def fresh_amp(monkeypatch):
    """apex's state is global."""
    monkeypatch.setattr(amp, "_amp_state", amp._State())
    yield
    amp._amp_state.handle._deactivate()
    _casts.patched.clear()


def initialized(model, optimizer_type=torch.optim.SGD, **options):
    optimizer = optimizer_type(model.parameters(), lr=1e-2)
    return amp.initialize(model, optimizer, verbosity=0, **options)


def backward(loss, optimizers, **options):
    with amp.scale_loss(loss, optimizers, **options) as scaled:
        scaled.backward()


def step(loss, optimizer):
    optimizer.zero_grad()
    backward(loss, optimizer)
    optimizer.step()


def scales():
    return [(entry["loss_scale"], entry["unskipped"]) for entry in amp.state_dict().values()]
