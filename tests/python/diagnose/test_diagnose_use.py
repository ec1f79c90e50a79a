"""`diagnose` as a guest: what it leaves behind, what it accepts, and what it prints and saves."""

import random
import re

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import faults
import mezzo
from faults import Host
from toys import Weight, assert_identical, backward, loss_of, mlp, prepared, snapshot


def with_state():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 4))


def drawing_loss(model):
    return loss_of(model) * (1 + random.random() + np.random.rand())


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_training_goes_on_as_if_it_had_not_been_called(level, dtype):
    def trained(interruption):
        random.seed(0)
        np.random.seed(0)
        settings = {"opt_level": level, "dtype": dtype, "loss_scale": 128}
        model, optimizer = prepared(with_state(), **settings)
        for _ in range(2):
            loss = drawing_loss(model)
            interruption(model)
            backward(loss, optimizer)
            interruption(model)
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(model, optimizer)

    def diagnose(model):
        assert mezzo.diagnose(model, drawing_loss, dtype=dtype).passed

    assert_identical(trained(diagnose), trained(lambda model: None))


@pytest.mark.parametrize("calls_before_failing", [0, 1, 100])
def test_a_plain_model_stays_plain_also_when_loss_fn_raises(calls_before_failing):
    model, outside = with_state(), torch.ones(1, requires_grad=True)
    loss_of(model).backward()
    calls = iter(range(calls_before_failing))

    def state():
        tensors = {"state": model.state_dict(), "gradients": [w.grad for w in model.parameters()]}
        return torch.utils._pytree.tree_map(torch.clone, tensors | {"rng": torch.get_rng_state()})

    def loss_fn(model):
        loss = loss_of(model) * outside.sum()
        next(calls)
        return loss

    before, weights, attributes = state(), list(model.parameters()), set(vars(model))
    if calls_before_failing < 2:
        with pytest.raises(StopIteration):
            mezzo.diagnose(model, loss_fn, dtype="fp16")
    else:
        mezzo.diagnose(model, loss_fn, dtype="fp16")
    assert_identical(state(), before)
    assert list(map(id, model.parameters())) == list(map(id, weights))
    assert (set(vars(model)), outside.grad) == (attributes, None)
    assert_identical(model[0](torch.ones(8)), model[0].weight @ torch.ones(8) + model[0].bias)


class Recomputed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_sees_through_checkpointing(reentrant):
    healthy = nn.Sequential(nn.Linear(32, 32), nn.Dropout(), nn.Tanh())
    assert not mezzo.diagnose(
        Host(Recomputed(healthy, reentrant)), faults.loss_of, dtype="fp16"
    ).findings
    report = mezzo.diagnose(
        Host(Recomputed(faults.SquaredSum(), reentrant)), faults.loss_of, dtype="fp16"
    )
    assert (report.findings[0].module, report.passed) == ("body.1.inner", True)


@pytest.mark.parametrize(
    "region", [torch.no_grad, torch.inference_mode, mezzo.fp32, lambda: mezzo.autocast("bf16")]
)
def test_the_callers_region_changes_nothing(region):
    model = Host(faults.FaintBranch())
    expected = mezzo.diagnose(model, faults.loss_of, dtype="fp16")
    with region():
        assert str(mezzo.diagnose(model, faults.loss_of, dtype="fp16")) == str(expected)


def test_a_frozen_model_is_judged_by_forward():
    model = Host(faults.SquaredSum()).requires_grad_(False)
    report = mezzo.diagnose(model, faults.loss_of, dtype="fp16")
    assert (report.findings[0].module, report.passed) == ("body.1", True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": len}, TypeError, "must be a torch.nn.Module"),
        ({"model": nn.LazyLinear(4)}, ValueError, "lazy or meta"),
        ({"loss_fn": torch.ones(())}, TypeError, "a function from the model"),
        ({"loss_fn": lambda model: model(torch.ones(8))}, TypeError, r"shape \(4,\)"),
        ({"loss_fn": lambda model: loss_of(model).item()}, TypeError, "returned float"),
        ({"loss_fn": lambda model: loss_of(mlp())}, ValueError, "no op inside the model"),
        ({"dtype": "fp32"}, ValueError, "fp16"),
        ({"tolerance": 5}, ValueError, "0.01 for 1%"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        mezzo.diagnose(**{"model": mlp(), "loss_fn": loss_of, "dtype": "fp16"} | arguments)


def test_it_prints_as_a_short_table():
    lines = str(mezzo.diagnose(Host(faults.SquaredSum()), faults.loss_of, dtype="fp16")).split("\n")
    assert lines[1].split() == ["module", "op", "phase", "kind", "detail"]
    assert lines[2].split()[:4] == ["body.1", "mul", "forward", "overflow"]
    assert len(lines) < 20


def test_the_page_draws_histograms_and_keeps_names_as_text(tmp_path):
    name = "<script>alert(1)<|script>*[&"
    model = nn.ModuleDict({name: Weight(torch.full((4,), 300.0), lambda w: (w * w).sum())})
    report = mezzo.diagnose(model, lambda model: model[name](), dtype="fp16")
    assert (report.findings[0].module, report.passed) == (name, True)
    report.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<script>alert" not in page
    assert "&lt;script&gt;alert" in page
    rows = re.findall(r'<svg class="histogram".*?d="(.*?)"/><path class="bad" d="(.*?)"', page)
    # One bar each: 300 fits, and 90,000 does not.
    assert {(1, 0), (0, 1)} == {(fits.count("M"), rest.count("M")) for fits, rest in rows}
    with pytest.raises(FileNotFoundError):
        report.save_html(tmp_path / "missing" / "page.html")


def test_a_sharded_model_is_refused_by_diagnose_and_export(tmp_path):
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = mezzo.initialize(fully_shard(mlp()))
        with pytest.raises(ValueError, match="diagnose needs the whole model"):
            mezzo.diagnose(model, loss_of, dtype="fp16")
        with pytest.raises(ValueError, match="export needs the whole model"):
            mezzo.export(model, torch.ones(2, 8), tmp_path / "model.onnx")
    finally:
        distributed.destroy_process_group()
    assert list(tmp_path.iterdir()) == []
