"""Code outside the model and the optimizer changes a 16-bit weight as it would an fp32 one."""

import copy
import functools
import gc

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import mezzo
from mezzo._extension import native
from toys import (
    Weight,
    assert_identical,
    loss_of,
    mlp,
    prepared,
    relative_error,
    seeded,
    step,
    through_a_file,
    train,
)

pytestmark = pytest.mark.usefixtures("device")

M = 0.999


def assign(weight, values):
    weight.data = values


AVERAGES = {
    "in place": lambda t, s: t.data.mul_(M).add_(s.data, alpha=1 - M),
    "with a product": lambda t, s: t.data.mul_(M).add_((1 - M) * s.detach()),
    "lerp": lambda t, s: t.lerp_(s, 1 - M),
    "foreach": lambda t, s: torch._foreach_lerp_([t], [s], 1 - M),
    "foreach in parts": lambda t, s: torch._foreach_add_(
        [t], torch._foreach_mul(torch._foreach_sub([s], [t]), 1 - M)
    ),
    "difference": lambda t, s: t.sub_((1 - M) * (t - s)),
    "new data": lambda t, s: assign(t, t.data * M + s.data * (1 - M)),
    "copy": lambda t, s: t.copy_(t * M + (1 - M) * s),
    "copy from fp32": lambda t, s: t.copy_(t.float() * M + (1 - M) * s.float()),
    "out": lambda t, s: torch.lerp(t, s, 1 - M, out=t.data),
    "by rows": lambda t, s: [t[i].lerp_(s[i], 1 - M) for i in range(len(t))],
    "transposed": lambda t, s: t.t().lerp_(s.t(), 1 - M),
    "index_add": lambda t, s: t.index_add_(0, torch.arange(len(t)), s - t, alpha=1 - M),
    "by index": lambda t, s: t.__setitem__(rows := torch.arange(4), t[rows] + (s - t) * (1 - M)),
    "through clamp_min": lambda t, s: assign(t, (t.data * M + s.data * (1 - M)).clamp_min(-9)),
    "addmm": lambda t, s: t.addmm_(torch.eye(len(t)), s, beta=M, alpha=1 - M),
}


class Distilling(nn.Module):
    def __init__(self, average):
        super().__init__()
        self.student = nn.Linear(8, 4, bias=False)
        self.teacher = nn.Linear(8, 4, bias=False).requires_grad_(False)
        nn.init.ones_(self.teacher.weight)
        self.average = torch.no_grad()(average)

    def update(self):
        self.average(self.teacher.weight, self.student.weight)

    def forward(self):
        self.update()


@pytest.mark.parametrize("place", ["update", "forward"])
@pytest.mark.parametrize("average", AVERAGES.values(), ids=AVERAGES)
def test_a_frozen_teacher_follows_its_student(average, place, dtype):
    model = Distilling(average)
    start, goal = model.teacher.weight.clone(), model.student.weight.detach().clone()
    mezzo.initialize(model, dtype=dtype)
    for _ in range(20):
        getattr(model, place)()
    assert model.teacher.weight.dtype == dtype
    moved = mezzo.fp32_state_dict(model)["teacher.weight"] - start
    assert relative_error(moved, (goal - start) * (1 - M**20)) < 0.005


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(M)},
        {"avg_fn": swa_utils.get_ema_avg_fn(M)},
    ],
    ids=["swa", "multi", "single"],
)
def test_an_averaged_model_equals_that_of_the_masters(options, dtype):
    (model, optimizer), plain = prepared(mlp(), dtype=dtype, loss_scale=256), mlp()
    average, expected = (swa_utils.AveragedModel(each, **options) for each in (model, plain))
    for seed in range(5):
        train(model, optimizer, [seed])
        plain.load_state_dict(mezzo.fp32_state_dict(model))
        average.update_parameters(model)
        expected.update_parameters(plain)
    actual = mezzo.fp32_state_dict(average)
    torch.testing.assert_close(actual, expected.state_dict(), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("use_buffers", [False, True])
def test_so_does_one_that_was_made_before_initialize(use_buffers, dtype):
    model, plain = mlp(), mlp()
    average, expected = (
        swa_utils.AveragedModel(m, use_buffers=use_buffers) for m in (model, plain)
    )
    model, optimizer = prepared(model, dtype=dtype, loss_scale=256)
    for seed in range(3):
        train(model, optimizer, [seed])
        plain.load_state_dict(mezzo.fp32_state_dict(model))
        average.update_parameters(model)
        expected.update_parameters(plain)
    torch.testing.assert_close(average.state_dict(), expected.state_dict(), rtol=1e-6, atol=1e-7)


def by_state_dict(model, convert=lambda value: value):
    teacher, student = (convert(each.weight.detach()) for each in (model.teacher, model.student))
    model.teacher.load_state_dict({"weight": teacher * M + student * (1 - M)})


def with_autograd_on(model):
    model.teacher.weight.data = model.teacher.weight.data * M + model.student.weight * (1 - M)


def by_a_sum(model):
    parts = [model.teacher.weight.data * M, model.student.weight.data * (1 - M)]
    model.teacher.weight.data = torch.stack(parts).sum(0)


@pytest.mark.parametrize(
    "update",
    [
        by_state_dict,
        lambda model: by_state_dict(model, torch.Tensor.float),
        with_autograd_on,
        by_a_sum,
        torch.no_grad()(lambda model: model()),
    ],
)
def test_so_it_does_by_other_ways(update, dtype):
    model = Distilling(AVERAGES["new data"])
    goal = model.student.weight.detach().clone()
    mezzo.initialize(model, dtype=dtype).teacher.load_state_dict({"weight": torch.ones(4, 8)})
    for _ in range(20):
        update(model)
    moved = mezzo.fp32_state_dict(model)["teacher.weight"] - 1
    assert relative_error(moved, (goal - 1) * (1 - M**20)) < 0.005


FORMULAS = {
    "decay": lambda w, x: w * 0.99 + (1 - 0.99) * x,
    "slow decay": lambda w, x: (1 - M) * x + M * w,
    "decay in a tensor": lambda w, x: torch.tensor(0.99) * w + 0.01 * x,
    "of the data": lambda w, x: w.data * 0.99 + 0.01 * x,
    "difference": lambda w, x: w + 0.01 * (x - w),
    "difference in fp32": lambda w, x: w - 0.01 * (w - x.float()),
    "lerp": lambda w, x: w.lerp(x, 0.01),
}
ASSIGNMENTS = {
    "parameter": lambda net, values: setattr(net, "weight", nn.Parameter(values)),
    "data": lambda net, values: assign(net.weight, values),
    "copy": lambda net, values: net.weight.data.copy_(values),
}


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("assignment", ASSIGNMENTS)
def test_an_average_that_autograd_records_follows_its_goal(formula, assignment, dtype):
    assert_follows_its_goal(formula, assignment, dtype, lambda model: model)


@pytest.mark.only_on("cpu")
@pytest.mark.filterwarnings("ignore:this graph changes a 16-bit", "ignore:The .grad attribute")
@pytest.mark.parametrize("formula", FORMULAS)
def test_so_does_one_that_a_compiled_graph_returns(formula):
    torch.compiler.reset()
    compiled = functools.partial(torch.compile, backend="aot_eager")
    assert_follows_its_goal(formula, "parameter", torch.bfloat16, compiled)


def assert_follows_its_goal(formula, assignment, dtype, wrap):
    class Codebook(Weight):
        def forward(self, x):
            goal = x.to(self.weight.dtype)
            ASSIGNMENTS[assignment](self, FORMULAS[formula](self.weight, goal))

    plain, model = (Codebook(torch.ones(4, 8)) for _ in "ab")
    mezzo.initialize(model, dtype=dtype)
    goal = (1 + seeded(4, 8) / 8).to(dtype).float().requires_grad_()
    for each in (plain, wrap(model)) * 20:
        each(goal)
    moved = mezzo.fp32_state_dict(model)["weight"] - 1
    assert relative_error(moved, plain.weight - 1) < 0.02


def test_a_layers_arithmetic_on_its_weight_gives_no_master(dtype):
    def forward(weight, x):
        return [weight * 0.1, weight + x.to(dtype), weight * x.to(dtype), x[:1].to(dtype) - weight]

    model = mezzo.initialize(Weight(seeded(4, 8), forward), dtype=dtype, output_dtype=None)
    assert not any(map(native.has_master, model(seeded(4, 8))))


def test_looking_up_an_embedding_gives_no_master(dtype):
    table = mezzo.initialize(nn.Embedding(4, 8), dtype=dtype, output_dtype=None)
    for grad_mode in (False, True):
        with torch.set_grad_enabled(grad_mode):
            assert_identical(table(torch.arange(4)).float(), through_a_file(table.weight).float())


def test_an_activation_of_a_frozen_weights_size_gets_no_master(dtype):
    table = Weight(seeded(1, 4, 8), lambda weight, x: (x.to(dtype) + weight) * 3 - weight)
    model, x = mezzo.initialize(table.requires_grad_(False), dtype=dtype), seeded(2, 4, 8, seed=1)
    assert_identical(model(x[:1]), model(x)[:1])


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda weight: weight.data.copy_(torch.ones_like(weight)),
        lambda weight: weight.data.copy_(torch.ones_like(weight, dtype=torch.uint8)),
        lambda weight: weight.data.fill_(1),
        lambda weight: assign(weight, torch.ones_like(weight)),
    ],
)
def test_nothing_of_the_old_master_stays_in_new_values(overwrite, dtype):
    model, optimizer = prepared(mlp(), dtype=dtype)
    stored = optimizer.state_dict()["mezzo"]["masters"][0]
    before = stored.clone()
    overwrite(model[0].weight)
    assert_identical(mezzo.fp32_state_dict(model)["0.weight"], torch.ones(16, 8))
    assert stored.equal(before) or stored.eq(stored[0, 0]).all()


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("free", [gc.collect, mezzo.allocator.release])
def test_the_master_of_a_copy_that_is_gone_is_freed(free):
    model = mezzo.initialize(nn.Linear(512, 512))
    gc.collect()
    before = native.allocator_bytes_in_use()
    model.weight.detach().clone()
    free()
    assert native.allocator_bytes_in_use() == before


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_decay_by_hand_counts_beside_the_optimizers_steps(level, dtype):
    model, optimizer = prepared(
        Weight(torch.ones(64, 64)),
        torch.optim.SGD,
        1e-4,
        opt_level=level,
        dtype=dtype,
        loss_scale=1,
    )
    expected = 1
    for _ in range(100):
        step(model(), optimizer)
        model.weight.data.mul_(1 - 1e-4)
        expected = (expected - 1e-4) * (1 - 1e-4)
    assert model.weight.float().mean().item() - 1 == pytest.approx(expected - 1, rel=0.02)


def swap_by_clones(model):
    kept = [weight.detach().clone() for weight in model.parameters()]
    for weight, values in zip(model.parameters(), kept, strict=True):
        weight.data.zero_()
        weight.data.copy_(values)


def swap_by_data(model):
    for weight in model.parameters():
        kept = weight.data.clone()
        weight.data.add_(1)
        weight.data = kept


def swap_by_state_dict(model):
    kept = copy.deepcopy(model.state_dict())
    model.load_state_dict(mlp(seed=1).state_dict())
    model.load_state_dict(kept)


def swap_by_vector(model):
    layer = list(model[0].parameters())
    with torch.no_grad():
        kept = nn.utils.parameters_to_vector(layer)
        nn.utils.vector_to_parameters(torch.zeros_like(kept), layer)
        nn.utils.vector_to_parameters(kept, layer)


def swap_by_host(model):
    for weight in model.parameters():
        kept = weight.detach().cpu().clone()
        nn.init.normal_(weight)
        weight.data.copy_(kept)


@pytest.mark.parametrize(
    "swap", [swap_by_clones, swap_by_data, swap_by_state_dict, swap_by_vector, swap_by_host]
)
def test_weights_that_are_set_aside_and_put_back_lose_nothing(swap, dtype):
    (model, optimizer), reference = (prepared(mlp(), dtype=dtype, loss_scale=256) for _ in "ab")
    for seed in range(3):
        train(model, optimizer, [seed])
        swap(model)
    train(*reference, range(3))
    assert_identical(mezzo.fp32_state_dict(model), mezzo.fp32_state_dict(reference[0]))


class ScheduleFree(torch.optim.SGD):
    """Keeps a second point in fp32, and moves the weights towards it outside its step."""

    @torch.no_grad()
    def shift(self, fraction):
        for weight in self.param_groups[0]["params"]:
            weight.lerp_(self.state[weight]["momentum_buffer"], fraction)


def test_an_optimizers_other_methods_may_mix_a_weight_with_fp32_state(dtype):
    model = Weight(seeded(4, 4))
    optimizer = ScheduleFree(model.parameters(), 0.1, momentum=0.9)
    mezzo.initialize(model, optimizer, dtype=dtype, loss_scale=1)
    step(model(), optimizer)
    optimizer.shift(1e-3)
    expected = (seeded(4, 4) - 0.1).lerp(torch.ones(4, 4), 1e-3)
    torch.testing.assert_close(model.weight.detach().float(), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.01}),
        (torch.optim.AdamW, {"foreach": False}),
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.RMSprop, {}),
        (torch.optim.Adadelta, {"lr": 0.01}),
    ],
)
def test_an_optimizer_that_was_not_initialized_delivers_its_update(kind, options, dtype):
    slopes = (seeded(8, 8, seed=1) / 100).to(dtype).float()
    plain, model = (Weight(seeded(8, 8), lambda weight: (weight * slopes).sum()) for _ in "ab")
    mezzo.initialize(model, dtype=dtype)
    for each in (plain, model):
        optimizer = kind(each.parameters(), **{"lr": 1e-4} | options)
        for number in range(30):
            each().backward()
            optimizer.step()
            optimizer.zero_grad()
            if number == 10 and dtype == torch.bfloat16:  # fp16 cannot hold Adam's squares.
                optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    moved = (each.weight.float() - seeded(8, 8) for each in (model, plain))
    assert relative_error(*moved) < 0.01


def test_an_unusual_optimizer_that_was_not_initialized_gets_a_warning():
    model = mezzo.initialize(mlp())
    loss_of(model).backward()
    with pytest.warns(UserWarning, match=r"Adafactor .* Pass it to mezzo.initialize"):
        torch.optim.Adafactor(model.parameters()).step()
