"""Optimizers and loss scales under `mezzo.amp`."""

import copy
import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mezzo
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


def one_weight(device):
    model = nn.Linear(1, 1, bias=False, device=device)
    nn.init.ones_(model.weight)
    return model, torch.ones(1, device=device)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Rprop, torch.optim.LBFGS])
@apart
def test_fp16_without_a_scaler_finds_its_first_scale_and_then_skips(device, kind):
    amp.install(dtype="fp16")
    model, x = one_weight(device)
    optimizer = kind(model.parameters(), lr=2**-10)

    def moves(factor):
        def closure():
            optimizer.zero_grad()
            loss = model(x).square().sum() * factor / 2
            loss.backward()
            assert model.weight.grad.isfinite().all()
            nn.utils.clip_grad_value_(model.parameters(), 1)
            return loss

        before = model.weight.item()
        optimizer.step(closure)
        return model.weight.item() != before

    # The first fits at 2**12, and the others at 2**9.
    assert [moves(factor) for factor in (5, 100, 100, 100, 100)] == [True, *[False] * 3, True]


@apart
def test_fp16_repeats_a_pass_whose_gradients_the_script_uses(device):
    amp.install(dtype="fp16")
    model, x = one_weight(device)
    for total in (3, 6):
        (model(x) * 3).backward()
        assert model.weight.grad.item() == total
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    optimizer.step()
    model(x.requires_grad_()).backward()
    assert (x.grad.item(), model.weight.grad.item()) == (1, 7)

    rows = torch.tensor([[torch.nan], [1]], device=device, requires_grad=True)
    (slopes,) = torch.autograd.grad(model(rows), rows, rows.detach() / 4096)
    assert (slopes[0].isnan().item(), slopes[1].item()) == (True, 1 / 4096)


@apart
def test_fp16_warns_of_an_overflow_that_no_step_has_seen(device):
    amp.install(dtype="fp16")
    model, x = one_weight(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    optimizer.step()
    model(x).backward()
    assert model.weight.grad.item() == 0
    optimizer.zero_grad()
    with pytest.warns(UserWarning, match="no step was skipped for it"):
        model(x).backward()
    assert model.weight.grad.item() == 1


@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"dtype": "fp16", "opt_level": "O1"}])
@apart
def test_an_initialized_model_trains_as_without_the_drop_in(device, options):
    def trained():
        model, teacher = network(device), network(device)
        optimizer = torch.optim.Adam(model.parameters())
        mezzo.initialize(model, optimizer, **options)
        for seed in range(4):
            teacher(batch(device))
            with mezzo.scale_loss(model(batch(device, seed)).square().mean(), optimizer) as scaled:
                scaled.backward()
            optimizer.step()
            optimizer.zero_grad()
        return mezzo.fp32_state_dict(model)

    expected = trained()
    amp.install(dtype="fp16")
    torch.testing.assert_close(trained(), expected, rtol=0, atol=0)


@apart
def test_a_skipped_step_does_not_undo_a_load(device):
    amp.install(dtype="bf16")
    model = network(device)
    stored = {name: value + 1 for name, value in model.state_dict().items()}
    model(batch(device))
    model.load_state_dict(stored)
    (model(batch(device)).mean() * torch.inf).backward()
    torch.optim.SGD(model.parameters()).step()
    torch.testing.assert_close(model.state_dict(), stored, rtol=0, atol=0)


@apart
def test_fp16_without_a_scaler_refuses_16_bit_weights(device):
    amp.install(dtype="fp16")
    model = network(device)
    model[0].half()
    optimizer = torch.optim.SGD(model.parameters())
    with (
        pytest.raises(RuntimeError, match="SGD optimizer have 16 bits; use bf16"),
        torch.autocast(device),
    ):
        model(batch(device)).mean().backward()
    assert optimizer.param_groups[0]["params"][0].grad is None
