"""Scales, skipped steps and weights under injected overflows, against apex's rules in fp32."""

import dataclasses
import itertools
import math

import pytest
import torch
from torch import nn

from apex_toys import backward, fresh_amp, scales, step  # noqa: F401
from mezzo.apex import amp
from toys import Weight, assert_identical, loss_of, mlp

STEPS = 3


class Factors(nn.Module):
    """A matrix, and a gain that stays in fp32 at O2."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.linear = nn.Linear(2, 2, bias=False)
        self.norm = nn.BatchNorm1d(2).eval()

    def forward(self):
        return self.norm(self.linear(torch.tensor([[0.5, -1.0]]))).square().sum() / 16


@dataclasses.dataclass
class Mix:
    owners: tuple  # The optimizer of each model.
    losses: tuple  # The models of each loss.

    def build(self):
        models = [Factors(seed) for seed in range(len(self.owners))]
        groups = {owner: [] for owner in self.owners}
        for owner, model in zip(self.owners, models, strict=True):
            groups[owner].append({"params": model.parameters()})
        return models, [torch.optim.SGD(own, lr=0.5, momentum=0.5) for own in groups.values()]

    def reached(self, loss):
        return sorted({self.owners[model] for model in self.losses[loss]})

    def faults(self):
        """None, each single one, and one in every loss of a step and in every step of a loss."""
        places = [
            (loss, model, name)
            for loss, models in enumerate(self.losses)
            for model in models
            for name in ("linear", "norm")
        ]
        yield set()
        yield from ({(index % 2, *place)} for index, place in enumerate(places))
        yield {(1, *place) for place in places}
        yield {(number, *places[0]) for number in range(STEPS)}


MIXES = {
    "1 model, 1 optimizer, 1 loss": Mix((0,), ((0,),)),
    "1 model, 1 optimizer, 2 losses": Mix((0,), ((0,), (0,))),
    "2 models, 1 optimizer, 1 loss": Mix((0, 0), ((0, 1),)),
    "2 models, 1 optimizer, 2 losses": Mix((0, 0), ((0,), (1,))),
    "2 models, 2 optimizers, 1 loss": Mix((0, 1), ((0, 1),)),
    "2 models, 2 optimizers, 2 losses": Mix((0, 1), ((0,), (1,))),
    "3 models, 1 optimizer, 2 losses": Mix((0, 0, 0), ((0, 2), (1, 2))),
    "3 models, 2 optimizers, 2 losses": Mix((0, 0, 1), ((0, 1), (1, 2))),
    "3 models, 3 optimizers, 3 losses": Mix((0, 1, 2), ((0, 1), (1, 2), (2,))),
}


def by_the_rules(mix, faults, num_losses):
    """Each pass moves its own scale, and an overflow stops each optimizer that it was given."""
    models, optimizers = mix.build()
    scalers = [(2.0**16, 0)] * num_losses
    history = []
    for number in range(STEPS):
        skipping = set()
        for loss, members in enumerate(mix.losses):
            sum(models[model]() for model in members).backward()
            scale, clean = scalers[loss % num_losses]
            overflows = any(fault[:2] == (number, loss) for fault in faults)
            scalers[loss % num_losses] = (scale / 2, 0) if overflows else (scale, clean + 1)
            skipping.update(mix.reached(loss) if overflows else ())
        for index, optimizer in enumerate(optimizers):
            if index not in skipping:
                optimizer.step()
            optimizer.zero_grad()
        history.append((list(scalers), skipping))
    return history, [model.state_dict() for model in models]


def values_of(optimizer):
    return torch.cat([master.detach().flatten().float() for master in amp.master_params(optimizer)])


def under_amp(mix, faults, num_losses, level, clear):
    models, optimizers = amp.initialize(
        *mix.build(), opt_level=level, loss_scale="dynamic", num_losses=num_losses, verbosity=0
    )
    history = []
    for number in range(STEPS):
        for loss, members in enumerate(mix.losses):
            total = sum(models[model]() for model in members)
            named = [optimizers[index] for index in mix.reached(loss)]
            with amp.scale_loss(total, named, loss_id=loss % num_losses) as scaled:
                scaled.backward()
                for *_, model, name in (f for f in faults if f[:2] == (number, loss)):
                    getattr(models[model], name).weight.grad.view(-1)[0] = math.inf
        skipping = set()
        for index, optimizer in enumerate(optimizers):
            before = values_of(optimizer)
            optimizer.step()
            skipping.update([index] if torch.equal(values_of(optimizer), before) else ())
        clear(models, optimizers)
        history.append((scales(), skipping))
    return history, [model.state_dict() for model in models]


CLEARINGS = (
    lambda models, optimizers: [optimizer.zero_grad() for optimizer in optimizers],
    lambda models, optimizers: [model.zero_grad() for model in models],
    lambda models, optimizers: [model.zero_grad(set_to_none=False) for model in models],
)


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
@pytest.mark.parametrize("mix", MIXES.values(), ids=MIXES)
@pytest.mark.slow
def test_every_mix_follows_the_rules(mix, level):
    # A skip that is wrong moves a weight by 0.01 or more; O3 also rounds them, at each step.
    tolerance = {"O0": 1e-6, "O1": 3e-4, "O2": 3e-4, "O3": 2e-3}[level]
    cases = itertools.product(mix.faults(), sorted({1, len(mix.losses)}))
    for (faults, num_losses), clear in zip(cases, itertools.cycle(CLEARINGS)):
        history, weights = under_amp(mix, faults, num_losses, level, clear)
        expected_history, expected_weights = by_the_rules(mix, faults, num_losses)
        assert history == expected_history, faults
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=tolerance)


def one_weight(**options):
    model = Weight(torch.ones(2, 2), lambda weight, factor=2**-10: weight.sum() * factor)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    return amp.initialize(model, optimizer, **{"opt_level": "O2", "verbosity": 0} | options)


def value_of(model):
    return model.state_dict()["weight"][0, 0].item()


def test_a_real_overflow_halves_the_scale_until_the_gradient_fits(capsys):
    model, optimizer = one_weight(verbosity=1)
    for _ in range(4):
        step(model(4), optimizer)  # 4 * 2**14 is past 65,504.
    assert (scales(), value_of(model)) == ([(2**13, 1)], -3)
    assert capsys.readouterr().out.count("Gradient overflow") == 3


def test_the_scale_doubles_after_2000_clean_passes_up_to_its_ceiling():
    model, optimizer = one_weight(max_loss_scale=2**17)
    for expected in (2**17, 2**17):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": scales()[0][0], "unskipped": 1998}})
        backward(model(), optimizer)
        assert scales()[0][1] == 1999
        backward(model(), optimizer)
        assert scales() == [(expected, 0)]


@pytest.mark.parametrize(("floor", "expected"), [(None, 2.0**-24), (128, 128)])
def test_the_scale_has_no_floor_unless_given_one_and_a_warning_names_the_weight(floor, expected):
    model, optimizer = one_weight(min_loss_scale=floor)
    with pytest.warns(UserWarning, match="1 of 1 parameters: weight"):  # noqa: PT031
        for _ in range(40):
            step(model(math.nan), optimizer)
    assert (scales(), value_of(model)) == ([(expected, 0)], 1)


@pytest.mark.filterwarnings("ignore:.*in a row")
def test_endless_overflows_at_the_floor_are_an_error():
    model, optimizer = one_weight(min_loss_scale=2**16)
    for _ in range(99):
        step(model(math.nan), optimizer)
    with pytest.raises(RuntimeError, match=r"\(65536\), so loss scaling cannot cure"):
        step(model(math.nan), optimizer)


@pytest.mark.parametrize("loss_scale", [1, "128.0"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_static_scale_stays_and_the_weights_survive(level, loss_scale):
    model, optimizer = one_weight(opt_level=level, loss_scale=loss_scale)
    step(model(math.inf), optimizer)
    step(model(), optimizer)
    assert (scales()[0][0], value_of(model)) == (float(loss_scale), 1 - 2**-10)


def test_clipping_or_clearing_does_not_hide_an_overflow():
    model, optimizer = one_weight()
    backward(model(4), optimizer)
    nn.utils.clip_grad_value_(amp.master_params(optimizer), 0.5)
    optimizer.step()
    backward(model(4), optimizer)
    step(model(), optimizer)
    assert value_of(model) == 1
    step(model(), optimizer)
    assert value_of(model) == 1 - 2**-10


@pytest.mark.parametrize("delays", list(itertools.product([False, True], repeat=3)), ids=str)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_delayed_passes_add_up_under_any_scales_and_count_once(level, delays):
    model, optimizer = one_weight(opt_level=level, num_losses=2)
    amp._amp_state.loss_scalers[1]._loss_scale = 64
    for index, delay in enumerate(delays):
        backward(model(), optimizer, delay_unscale=delay, loss_id=index % 2)
    assert sum(clean for _, clean in scales()) == delays.count(False)
    optimizer.step()
    assert value_of(model) == 1 - 3 * 2**-10


def test_an_overflow_in_a_delayed_pass_is_found_by_the_next():
    model, optimizer = one_weight()
    backward(model(4), optimizer, delay_unscale=True)
    assert scales() == [(2**16, 0)]
    backward(model(), optimizer)
    optimizer.step()
    assert (scales(), value_of(model)) == ([(2**15, 0)], 1)


def test_an_overflow_in_a_closure_skips_that_step_alone():
    model, optimizer = one_weight()
    for factor in (4, 2**-10):

        def closure(factor=factor):
            optimizer.zero_grad()
            backward(model(factor), optimizer)
            return factor

        assert optimizer.step(closure) == factor
    assert (scales(), value_of(model)) == ([(2**15, 1)], 1 - 2**-10)


def test_a_skipped_step_leaves_no_trace_and_upsets_no_scheduler():
    model = nn.Sequential(nn.BatchNorm1d(8), mlp())
    optimizer = torch.optim.Adam(model.parameters())
    early = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
    late = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    step(loss_of(model) * math.inf, optimizer)
    early.step()
    late.step()
    assert_identical(dict(model.state_dict()), before)
    assert not optimizer.state
