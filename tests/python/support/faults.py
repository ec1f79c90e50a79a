"""Modules that are sound in fp32, each with one fault in 16 bits, and a model to plant them in."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH = 32


class Fault(nn.Module):
    dtype = "fp16"

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)


class AttentionScores(Fault):
    expected = ("aten::matmul", "forward", "overflow")

    def forward(self, x):
        query, key = 400 * self.linear(x), 400 * x
        return (query @ key.transpose(1, 2) / 4e5).softmax(-1) @ x


class SquaredSum(Fault):
    expected = ("aten::mul", "forward", "overflow")

    def forward(self, x):
        x = 1000 * self.linear(x)
        return x / (x * x).sum(-1, keepdim=True).sqrt()


class Epsilon(Fault):
    expected = ("aten::add", "forward", "underflow")

    def forward(self, x):
        energy = self.linear(x).sigmoid()
        energy = F.pad(energy[..., 1:], (1, 0))
        return energy.add(1, alpha=1e-10).log() / 10


class FaintBranch(Fault):
    expected = ("aten::mul", "backward", "underflow")

    def forward(self, x):
        return x + self.linear(x) * 1e-11


class LoudGradient(Fault):
    expected = ("aten::linear", "backward", "overflow")

    def forward(self, x):
        y = self.linear(x.detach()).float()
        return x + y.detach() + 1e12 * (y - y.detach())


class LoudProduct(Fault):
    expected = ("aten::linear", "forward", "overflow")

    def forward(self, x):
        y = F.linear(3000 * x, 300 * self.linear.weight, self.linear.bias)
        return F.layer_norm(y, (WIDTH,))


class LargeWeight(Fault):
    expected = ("gain", "forward", "overflow")

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.full((WIDTH,), 1e5))

    def forward(self, x):
        return self.linear(x) * (self.gain / 1e5)


class MaskedRow(Fault):
    expected = ("aten::mul", "forward", "overflow")

    def forward(self, x):
        scores = self.linear(x) @ x.mT
        padding = torch.zeros_like(scores)
        padding[:, -1] = 1
        return (scores + padding * -1e4 * 1e4).softmax(-1) @ x


class Positions(Fault):
    dtype = "bf16"
    expected = ("aten::mul", "forward", "rounding")

    def forward(self, x):
        positions = torch.arange(200, 200 + x.shape[1]).unsqueeze(-1)
        return self.linear(x) * (positions * torch.full_like(x, 1.375)).cos() * 4


class Cancellation(Fault):
    dtype = "bf16"
    expected = ("aten::add", "forward", "rounding")

    def forward(self, x):
        x = self.linear(x) + 200
        return F.layer_norm(x, (WIDTH,))


class SaturatedSigmoid(Fault):
    expected = ("aten::sigmoid", "forward", "rounding")

    def forward(self, x):
        return (1 - (self.linear(x) + 8).sigmoid()).log() / 4


FAULTS = Fault.__subclasses__()


class Host(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(8, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), fault, nn.Dropout(0.1))
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 4))

    def forward(self, x):
        return self.head(self.body(F.layer_norm(self.stem(x), (WIDTH,))))


def batch():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(8, 12, 8, generator=generator), torch.randn(8, 12, 4, generator=generator)


def loss_of(model):
    inputs, targets = batch()
    return F.mse_loss(model(inputs), targets)
