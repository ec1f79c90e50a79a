"""A recomputation must see the policy and the scope of the first pass."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mezzo
from toys import assert_identical, mlp

pytestmark = pytest.mark.usefixtures("device")

POLICY = mezzo.Policy(
    fp32=["tanh"],
    rules=[
        {"scope": "block.inner.3", "class": "fp32"},
        {"scope": "block", "op": "mul", "class": "low"},
    ],
)


class Block(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run
        self.inner = mlp()
        self.last = nn.Parameter(torch.randn(4, 4))

    def body(self, x):
        x = self.inner(x * 1.1).tanh()
        with mezzo.fp32():
            x = self.run(lambda y: y @ self.last, x)
        with torch.autocast(x.device.type, enabled=False):
            x = x.float() @ self.last.float()
        with mezzo.autocast("fp16"):
            return x @ self.last

    def forward(self, x):
        return self.run(self.body, x)


def gradients(run, how, call_backward):
    model = nn.Sequential()
    model.block = Block(run)
    x = torch.randn(5, 8, requires_grad=True)
    if how == "autocast":
        with mezzo.autocast("bf16", POLICY):
            y = model(x)
    else:
        y = mezzo.initialize(model, opt_level=how, policy=POLICY)(x)
    call_backward(y.float().square().sum())
    return [x.grad, *(weight.grad for weight in model.parameters())]


def on_another_thread(loss):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()


def in_another_region(loss):
    with mezzo.autocast("fp16", mezzo.Policy(fp32=["matmul"])):
        loss.backward()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("how", ["autocast", "O1", "O2"])
@pytest.mark.parametrize("backward", [torch.Tensor.backward, on_another_thread, in_another_region])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_checkpointing_changes_no_bit_of_any_gradient(reentrant, how, backward, route):
    actual = gradients(lambda f, x: checkpoint(f, x, use_reentrant=reentrant), how, backward)
    assert_identical(actual, gradients(lambda f, x: f(x), how, torch.Tensor.backward))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_from_outside_any_region_is_recomputed_outside(reentrant):
    mezzo.autocast("bf16")
    x = torch.randn(4, 4, requires_grad=True)
    in_another_region(checkpoint(lambda y: (y @ y).sin(), x, use_reentrant=reentrant).sum())
    assert_identical(x.grad, torch.autograd.grad((x @ x).sin().sum(), x)[0])
