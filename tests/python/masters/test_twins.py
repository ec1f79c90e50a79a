"""A model goes through random steps, edits, copies, loads and failures beside a plain fp32 twin.

Each pass is compared with the twin's, within the type's rounding. The twin's step then gets the
model's own gradients, so that the masters have to agree with its weights to fp32's last digits.
"""

import copy

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import mezzo
from failures import interrupt
from toys import backward, loss_of, mlp, relative_error, seeded, through_a_file, true_gradients

seeds = st.integers(0, 99)
layers = st.sampled_from([0, 1, 3])

EDITS = [
    lambda weight: weight.data.mul_(1 - 1e-4),
    lambda weight: weight.add_(seeded(*weight.shape), alpha=1e-4),
    lambda weight: weight[1:3].clamp_(-0.1, 0.1),
    lambda weight: torch._foreach_lerp_([weight], [torch.zeros_like(weight)], 1e-3),
    lambda weight: setattr(weight, "data", weight.data * 0.9999 + 1e-4),
    lambda weight: weight.copy_(seeded(*weight.shape) / 4),
    lambda weight: weight[0].zero_(),
]


class Twins(RuleBasedStateMachine):
    def __init__(self, kind, options):
        super().__init__()
        self.kind, self.options = kind, options
        self.twin = mlp()
        self.twin_optimizer = kind(self.twin.parameters(), lr=1e-3)
        self.start(mlp())
        self.kept = None

    def start(self, model):
        optimizer = self.kind(model.parameters(), lr=1e-3)
        self.model, self.optimizer = mezzo.initialize(model, optimizer, **self.options)

    def pass_on_gradients(self, batches):
        self.optimizer.zero_grad()
        self.twin.zero_grad()
        for seed in batches:
            backward(loss_of(self.model, seed), self.optimizer)
            loss_of(self.twin, seed).backward()
        pairs = zip(true_gradients(self.optimizer), self.twin.parameters(), strict=True)
        for gradient, weight in pairs:
            assert (gradient is None) == (weight.grad is None)
            assert gradient is None or relative_error(gradient, weight.grad) < 0.1
            weight.grad = gradient

    @rule(batches=st.lists(seeds, min_size=1, max_size=3))
    def step(self, batches):
        self.pass_on_gradients(batches)
        self.optimizer.step()
        self.twin_optimizer.step()

    @rule()
    def overflow(self):
        self.optimizer.zero_grad()
        backward(loss_of(self.model) * torch.inf, self.optimizer)
        self.optimizer.step()
        self.step([0])

    @rule(seed=seeds, line=st.integers(1, 250))
    def interrupted_step(self, seed, line):
        """Each weight has then taken the step or not, and the twin does likewise."""
        self.pass_on_gradients([seed])
        before = mezzo.fp32_state_dict(self.model)
        interrupt(self.optimizer.step, line)
        after = mezzo.fp32_state_dict(self.model)
        for name, weight in self.twin.named_parameters():
            weight.grad = None if after[name].equal(before[name]) else weight.grad
        self.twin_optimizer.step()
        self.twin_optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))

    @rule(edit=st.sampled_from(EDITS), layer=layers)
    @torch.no_grad()
    def edit(self, edit, layer):
        for model in (self.model, self.twin):
            edit(model[layer].weight)

    @rule(layer=st.sampled_from([0, 1]), trains=st.booleans())
    def freeze(self, layer, trains):
        for model in (self.model, self.twin):
            model[layer].requires_grad_(trains)

    @rule()
    def go_on_with_a_copy(self):
        stored = self.optimizer.state_dict()
        self.start(copy.deepcopy(self.model))
        self.optimizer.load_state_dict(stored)

    @rule()
    def go_on_with_a_pickle(self):
        stored = through_a_file(self.optimizer.state_dict())
        self.start(through_a_file(self.model, weights_only=False))
        self.optimizer.load_state_dict(stored)

    @rule(optimizer_first=st.booleans())
    def resume(self, optimizer_first):
        stored = through_a_file([self.model.state_dict(), self.optimizer.state_dict()])
        trains = [weight.requires_grad for weight in self.model.parameters()]
        self.start(mlp(seed=1))
        for index in (1, 0) if optimizer_first else (0, 1):
            (self.model, self.optimizer)[index].load_state_dict(stored[index])
        for weight, flag in zip(self.model.parameters(), trains, strict=True):
            weight.requires_grad_(flag)

    @rule()
    def keep_weights(self):
        self.kept = [copy.deepcopy(model.state_dict()) for model in (self.model, self.twin)]

    @rule()
    def put_weights_back(self):
        for model, stored in zip((self.model, self.twin), self.kept or (), strict=False):
            model.load_state_dict(stored)

    @rule()
    def leave_and_come_back(self):
        self.optimizer.zero_grad()
        mezzo.restore(self.model, self.optimizer)
        trains = [weight.requires_grad for weight in self.model.parameters()]
        mezzo.initialize(self.model.requires_grad_(), self.optimizer, **self.options)
        for weight, flag in zip(self.model.parameters(), trains, strict=True):
            weight.requires_grad_(flag)

    @invariant()
    def masters_are_the_twins_weights(self):
        actual = mezzo.fp32_state_dict(self.model)
        torch.testing.assert_close(actual, self.twin.state_dict(), rtol=2e-6, atol=3e-7)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adamax], ids=["fused", "own"])
@pytest.mark.parametrize("examples", [6, pytest.param(150, marks=pytest.mark.slow)])
def test_a_model_and_its_twin_stay_in_agreement(level, kind, examples, dtype):
    options = {"opt_level": level, "dtype": dtype, "loss_scale": 256}
    run_state_machine_as_test(
        lambda: Twins(kind, options),
        settings=settings(max_examples=examples, stateful_step_count=25),
    )
