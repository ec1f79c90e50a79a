"""Passes on side streams and in CUDA graphs, against the same passes run plainly."""

import contextlib
import math

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import mezzo
from toys import Weight, assert_identical, backward, mlp, prepared, seeded, snapshot

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.only_on("cuda")]

SCALE = mezzo.LossScale(init_scale=256, growth_interval=2)


def on_a_side_stream(work):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


class Run:
    """A loop whose batch has a fixed place, as a graph needs."""

    def __init__(self, optimizer_type=torch.optim.AdamW, **settings):
        model = nn.Sequential(mlp(), nn.BatchNorm1d(4))
        self.model, self.optimizer = prepared(model, optimizer_type, max_grad_norm=0.5, **settings)
        self.batch = seeded(32, 8)

    def passes(self):
        backward((self.model(self.batch) - self.batch[:, :4]).square().mean(), self.optimizer)

    def warm_up(self, micro_batches=1):
        for _ in range(2):
            self.optimizer.zero_grad()
            for _ in range(micro_batches):
                self.passes()
            self.optimizer.step()

    def train(self, passes, *, micro_batches=1, between=lambda: None, zero=lambda: None):
        """One micro-batch in the third step is NaN."""
        for step in range(8):
            zero()
            for part in range(micro_batches):
                spoils = (step, part) == (2, micro_batches // 2)
                self.batch.copy_(seeded(32, 8, seed=10 * step + part) * (math.nan if spoils else 1))
                passes()
            between()
            self.optimizer.step()
            self.optimizer.param_groups[0]["lr"] *= 0.9
        assert mezzo.stats(self.optimizer).skipped_steps == 1
        return snapshot(self.model, self.optimizer), mezzo.stats(self.optimizer).loss_scale


LEVELS = pytest.mark.parametrize("opt_level", ["O1", "O2", "O3"])
TYPES = pytest.mark.parametrize(
    "settings", [{"dtype": "bf16"}, {"dtype": "fp16", "loss_scale": SCALE}], ids=["bf16", "fp16"]
)


@LEVELS
@TYPES
def test_passes_on_a_side_stream_give_the_same_run(opt_level, settings):
    plain, run = (Run(opt_level=opt_level, **settings) for _ in range(2))
    actual = run.train(lambda: on_a_side_stream(run.passes), zero=run.optimizer.zero_grad)
    assert_identical(actual, plain.train(plain.passes, zero=plain.optimizer.zero_grad))


def test_passes_on_a_side_stream_wait_for_no_other(simulator):
    run = Run()
    run.warm_up()
    with torch.cuda.stream(torch.cuda.Stream()), simulator.log() as log:
        run.passes()
    assert log.stream_waits == 0


@LEVELS
@TYPES
@pytest.mark.parametrize("optimizer_type", [torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("clips_by_hand", [False, True])
def test_replayed_passes_give_the_same_run(opt_level, settings, optimizer_type, clips_by_hand):
    def train(captures):
        run = Run(optimizer_type, opt_level=opt_level, **settings)
        on_a_side_stream(run.warm_up)
        run.optimizer.zero_grad()

        def between():
            if clips_by_hand:
                nn.utils.clip_grad_value_(mezzo.master_params(run.optimizer), 0.01)

        if captures:
            return run.train(captured(run.passes), between=between)
        return run.train(run.passes, between=between, zero=run.optimizer.zero_grad)

    assert_identical(train(captures=True), train(captures=False))


@LEVELS
@TYPES
@pytest.mark.parametrize("optimizer_type", [torch.optim.AdamW, torch.optim.RMSprop])
def test_micro_batches_that_are_each_a_replay_give_the_same_run(
    opt_level, settings, optimizer_type
):
    def train(captures):
        run = Run(optimizer_type, opt_level=opt_level, **settings)
        on_a_side_stream(lambda: run.warm_up(micro_batches=2))
        passes = captured(run.passes) if captures else run.passes
        return run.train(passes, micro_batches=3, zero=lambda: run.optimizer.zero_grad(False))

    assert_identical(train(captures=True), train(captures=False))


@TYPES
def test_micro_batches_inside_one_graph_give_the_same_run(settings):
    def train(captures):
        run = Run(**settings)
        on_a_side_stream(lambda: run.warm_up(micro_batches=2))

        def passes():
            run.optimizer.zero_grad()
            for _ in range(3):
                run.batch.mul_(1.5)
                run.passes()

        return run.train(captured(passes) if captures else passes)

    assert_identical(train(captures=True), train(captures=False))


def test_1000_replays_add_up():
    model, optimizer = prepared(Weight(torch.zeros(1)))
    on_a_side_stream(lambda: [backward(model(), optimizer) for _ in range(2)])
    replay = captured(lambda: backward(model(), optimizer))
    for _ in range(998):
        replay()
    assert model.weight.grad.item() == 1000


@pytest.mark.parametrize("options", [{}, {"capturable": True}, {"fused": True}], ids=str)
@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_captured_step_is_refused(options):
    run = Run(lambda weights, lr: torch.optim.AdamW(weights, lr, **options))
    on_a_side_stream(run.warm_up)
    before = snapshot(run.model, run.optimizer)
    with pytest.raises(RuntimeError, match="step after each replay"):
        captured(run.optimizer.step)
    assert_identical(snapshot(run.model, run.optimizer), before)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_without_a_warm_up_is_refused():
    with pytest.raises(RuntimeError, match="Warm up first"):
        captured(Run().passes)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_would_freeze_the_loss_scale_is_refused():
    run = Run(dtype="fp16", loss_scale=SCALE)
    on_a_side_stream(lambda: run.warm_up(micro_batches=2))
    weights = list(run.model.parameters())
    with pytest.raises(RuntimeError, match="use bf16"):
        captured(lambda: mezzo.grad(run.model(run.batch).sum(), weights, run.optimizer))
    on_a_side_stream(run.passes)
    mezzo.master_params(run.optimizer)
    with pytest.raises(RuntimeError, match="have been unscaled"):
        captured(run.passes)


def test_a_first_pass_under_a_dispatch_mode_does_not_hinder_a_capture():
    def train(counts_flops):
        run = Run()
        with FlopCounterMode(display=False) if counts_flops else contextlib.nullcontext():
            run.model(run.batch)
        on_a_side_stream(run.warm_up)
        run.optimizer.zero_grad()
        return run.train(captured(run.passes))

    assert_identical(train(counts_flops=True), train(counts_flops=False))
