"""Optimizers and loss scales under `mezzo.amp`."""

import copy
import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from apart import apart
from mezzo import amp

pytestmark = pytest.mark.usefixtures("device")
FP16 = torch.float16
TINY = 2.0**-21  # Shared among a batch, a gradient of that size is zero in fp16.


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).to(device)


def batch(device, seed=0):
    return torch.randn(32, 8, generator=torch.Generator().manual_seed(seed)).to(device)


def require_near(actual, expected):
    actual, expected = (torch.cat([t.flatten() for t in each]) for each in (actual, expected))
    assert (actual - expected).double().norm() < 0.01 * expected.double().norm()


class Halved(torch.optim.Adam):
    def step(self, closure=None, *, factor):
        for weight in self.param_groups[0]["params"]:
            weight.grad *= factor
        return super().step(closure)


@apart
def test_each_optimizer_steps_as_without_mezzo_and_runs_its_hooks(device):
    def results():
        kinds = ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "NAdam", "LBFGS")
        for kind in (*(getattr(torch.optim, name) for name in kinds), Halved):
            torch.manual_seed(0)
            model, calls = nn.Linear(8, 1).to(device), []
            optimizer = kind(model.parameters(), lr=0.01)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            optimizer.register_step_pre_hook(lambda *_, calls=calls: calls.append(0))
            optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))

            def closure(model=model):
                model.zero_grad()
                loss = model(batch(device)).square().mean()
                loss.backward()
                return loss

            for _ in range(3):
                closure()
                loss = optimizer.step(closure, **({"factor": 0.5} if kind is Halved else {}))
                schedule.step()
            yield loss, model.state_dict(), calls, set(optimizer.state[model.weight])

    expected = list(results())
    amp.install()
    for ours, theirs in zip(results(), expected, strict=True):
        torch.testing.assert_close(ours[:3], theirs[:3])
        assert ours[3] == theirs[3]
    assert (amp._summary.tally.fused, amp._summary.tally.steps) == (15, 24)


@pytest.mark.parametrize("kind", ["plain", "fused", "names alone", "NAdam", "bf16", "own scale"])
@apart
def test_a_skipped_step_leaves_no_trace(device, kind):
    model = network(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=kind == "fused")
    optimizer = torch.optim.NAdam(model.parameters()) if kind == "NAdam" else optimizer
    names = amp if kind == "names alone" else torch.amp
    if kind != "names alone":
        amp.install(dtype="fp16" if kind == "own scale" else None)
    scaler = names.GradScaler(device, 64, enabled=kind not in {"bf16", "own scale"})

    def step(x):
        with names.autocast(device, torch.bfloat16 if kind == "bf16" else FP16):
            loss = model(x).square().mean() / 1024
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        nn.utils.clip_grad_value_(model.parameters(), 1e9)
        scaler.step(optimizer)
        scaler.update()
        return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))

    before = step(batch(device))
    assert before[0]["1.num_batches_tracked"] == 1
    torch.testing.assert_close(step(batch(device) * torch.inf), before, rtol=0, atol=0)
    assert step(batch(device))[1][0]["step"] == 2


@pytest.mark.parametrize("installs", [True, False])
@apart
def test_the_scale_has_a_floor_and_says_so_once(device, installs):
    if installs:
        amp.install()
    weight = nn.Parameter(torch.ones(1, device=device))
    optimizer = torch.optim.SGD([weight], lr=1)
    scaler = (torch.amp if installs else amp).GradScaler(device, 2.0**-10)

    def step(factor):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    with pytest.warns(UserWarning, match="lowest loss scale.*--diagnose") as heard:
        list(map(step, [torch.nan] * 200))
    assert (len(heard), scaler.get_scale(), weight.item()) == (1, 2.0**-14, 1)
    step(0.5)
    assert weight.item() == 0.5
    theirs = torch.amp.GradScaler(device)
    theirs.load_state_dict(scaler.state_dict())
    assert theirs.state_dict() == scaler.state_dict()


@pytest.mark.only_on("cuda")
@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("scales", [True, False])
@apart
def test_a_step_that_did_not_wait_for_the_gpu_still_does_not(device, scales):
    amp.install()
    model, x = network(device), batch(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(device, 64, enabled=scales)
    for _ in range(3):
        with sys.modules["simulated_cuda"].log() as log:
            with torch.autocast(device):
                loss = model(x).mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert [wait for wait in log.waits if wait != "event"] == []


@apart
def test_a_model_and_its_optimizer_are_freed(device):
    amp.install(dtype="fp16")
    model = network(device)
    optimizer = torch.optim.Adam(model.parameters())
    (model(batch(device)).mean() / 64).backward()
    optimizer.step()
    remains = [weakref.ref(each) for each in (model, optimizer, model[0].weight)]
    del model, optimizer
    gc.collect()
    assert [each() for each in remains] == [None] * 3


def accumulated(model, x):
    for part in x.chunk(2):
        (model(part).square().mean() * TINY).backward()


def of_the_input(model, x):
    (model(x.requires_grad_()).square().mean() * TINY).backward(inputs=[x])
    return [x.grad]


def seeded(model, x):
    output = model(x)
    output.backward(output.detach() * TINY / 32)


def hooked(model, x):
    seen = []
    model[0].weight.register_hook(seen.append)
    model[0].weight.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad.clone()))
    accumulated(model, x)
    return seen


def retained(model, x):
    hidden = model[:3](x)
    hidden.retain_grad()
    loss = model[3](hidden).square().mean() * TINY
    loss.backward(retain_graph=True)
    loss.backward()
    return [hidden.grad]


def by_grad(model, x):
    return torch.autograd.grad(model(x).square().mean() * TINY, list(model.parameters()))


def by_grad_that_overflows(model, x):
    return torch.autograd.grad(model(x).square().sum() * 8, list(model.parameters()))


def with_a_penalty(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum() / 16, x, create_graph=True)
    slope.square().sum().backward()
    return [model[3].weight.grad]


def recomputed(model, x):
    hidden = checkpoint(model[:3], model[0](x), use_reentrant=True)
    (model[3](hidden).square().mean() * TINY).backward()


def under_a_mode(model, x):
    with torch.device(x.device):
        return by_grad(model, x) + tuple(of_the_input(model, x))


def for_each_sample(model, x):
    del model[1]

    def loss(weights, sample):
        return torch.func.functional_call(model, weights, sample[None]).square().sum()

    weights = dict(model.named_parameters())
    return torch.vmap(torch.func.grad(loss), (None, 0))(weights, x).values()


@apart
def test_fp16_without_a_scaler_gives_true_gradients_that_have_not_underflowed(device):
    def gradients(case):
        model = network(device)
        optimizer = torch.optim.SGD(model.parameters())
        return case(model, batch(device)) or [w.grad for w in optimizer.param_groups[0]["params"]]

    cases = [accumulated, of_the_input, seeded, hooked, retained, by_grad, by_grad_that_overflows]
    cases += [with_a_penalty, recomputed, under_a_mode, for_each_sample]
    expected = [list(gradients(case)) for case in cases]
    amp.install(dtype="fp16")
    for case, true in zip(cases, expected, strict=True):
        actual = list(gradients(case))
        assert not all(map(torch.equal, actual, true)), case
        try:
            require_near(actual, true)
        except AssertionError as error:
            raise AssertionError(case.__name__) from error


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Rprop, torch.optim.LBFGS])
@apart
def test_fp16_without_a_scaler_skips_until_its_scale_fits(device, kind):
    amp.install(dtype="fp16")
    model = nn.Linear(1, 1, bias=False, device=device)
    nn.init.ones_(model.weight)
    optimizer = kind(model.parameters(), lr=2**-10)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.ones(1, device=device)).sum() * 5
        loss.backward()
        nn.utils.clip_grad_value_(model.parameters(), 1)
        return loss

    moved = []
    for _ in range(5):
        optimizer.step(closure)
        moved.append(model.weight.item() != 1)
    assert moved == [False] * 3 + [True] * 2  # 5 * 2**13 is the first that is below 65504.


@apart
def test_fp16_without_an_optimizer_warns_of_an_overflow_and_spoils_nothing(device):
    amp.install(dtype="fp16")
    model, x = nn.Linear(1, 1, bias=False, device=device), torch.ones(1, device=device)
    with pytest.warns(UserWarning, match="no optimizer is there to skip a step"):
        model(x).backward()
    assert model.weight.grad.item() == 0
    model(x).backward()
    assert model.weight.grad.item() == 1


@apart
def test_fp16_without_a_scaler_refuses_16_bit_weights(device):
    amp.install(dtype="fp16")
    model = network(device)
    model[0].half()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="SGD optimizer have 16 bits; use bf16"):
        model(batch(device)).mean().backward()
    assert optimizer.param_groups[0]["params"][0].grad is None
