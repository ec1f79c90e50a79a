"""Faults of other mixed-precision tools, each with its right value."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mezzo
from toys import (
    Weight,
    assert_identical,
    backward,
    loss_of,
    mlp,
    prepared,
    relative_error,
    snapshot,
    step,
    through_a_file,
    train,
    true_gradients,
)

pytestmark = pytest.mark.usefixtures("device")

SGD = torch.optim.SGD


def hundred_steps(count, **settings):
    model = Weight(torch.ones(count))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    mezzo.initialize(model, optimizer, loss_scale=128, **settings)
    for _ in range(100):
        step(model(), optimizer)
    return mezzo.fp32_state_dict(model)["weight"]


def test_updates_too_small_for_the_weight_add_up_in_its_master(dtype):
    assert hundred_steps(1, dtype=dtype).item() == pytest.approx(0.9, abs=5e-6)


def test_updates_too_small_for_the_weight_add_up_on_average_without_masters(dtype):
    weights = hundred_steps(50_000, opt_level="O3", dtype=dtype)
    assert weights.mean().item() == pytest.approx(0.9, abs=1e-3)


@pytest.mark.parametrize("opt_level", ["O1", "O2", "O3"])
def test_1000_micro_batches_add_up(opt_level, dtype):
    model = Weight(torch.zeros(1, 1), lambda weight: F.linear(torch.ones(1, 1), weight))
    model, optimizer = prepared(model, SGD, lr=1, opt_level=opt_level, dtype=dtype, loss_scale=8)
    for _ in range(1000):
        backward(model().sum(), optimizer)
    optimizer.step()
    assert model.weight.item() == -1000


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, rows: F.embedding(rows, table),
        lambda table, rows: F.embedding_bag(rows[None], table, mode="sum"),
        lambda table, rows: table[rows],
        lambda table, rows: (table + 1)[rows],
        lambda table, rows: table.index_select(0, rows),
        lambda table, rows: table.gather(0, rows[:, None].expand(-1, 4)),
    ],
    ids=["embedding", "embedding_bag", "index", "index of a result", "index_select", "gather"],
)
def test_1000_look_ups_of_one_row_add_up(look_up, opt_level):
    model, optimizer = prepared(Weight(torch.zeros(3, 4), look_up), opt_level=opt_level)
    backward(model(torch.ones(1000, dtype=torch.long)).sum(), optimizer)
    assert model.weight.grad.tolist() == [[0] * 4, [1000] * 4, [0] * 4]


@pytest.mark.parametrize(
    "add_up",
    [
        lambda total, rows, ones: total.index_add(0, rows, ones),
        lambda total, rows, ones: (total.index_add_(0, rows, ones), total)[1],
        lambda total, rows, ones: total.index_put_((rows,), ones, accumulate=True),
        lambda total, rows, ones: total.put(rows, ones, accumulate=True),
        lambda total, rows, ones: total.scatter_add(0, rows, ones),
        lambda total, rows, ones: F.adaptive_avg_pool3d(ones.view(1, 10, 10, 10), (1, 1, 2)) * 1000,
    ],
    ids=["index_add", "index_add_", "index_put_", "put", "scatter_add", "adaptive_avg_pool3d"],
)
def test_1000_addends_in_a_forward_pass_add_up(add_up):
    ones = torch.ones(1000, dtype=torch.bfloat16, requires_grad=True)
    with mezzo.autocast("bf16"):
        total = add_up(ones.new_zeros(1), torch.zeros(1000, dtype=torch.long), ones)
    assert total.unique().tolist() == [1000]
    assert torch.autograd.grad(total.mean(), ones)[0].tolist() == [1] * 1000


def test_the_gradient_of_a_norms_bias_adds_up_over_many_rows(dtype):
    norm = nn.LayerNorm(16)
    with mezzo.autocast(dtype):
        norm(torch.randn(8192, 16, dtype=dtype)).float().sum().backward()
    assert norm.bias.grad.tolist() == [8192] * 16


@pytest.mark.parametrize("settings", [{"opt_level": "O1"}, {"grad_dtype": "fp32"}], ids=str)
def test_1000_uses_of_one_weight_add_up(settings, route):
    def use_often(weight):
        return sum(F.linear(torch.ones(1, 2), weight).sum() for _ in range(1000))

    model, optimizer = prepared(Weight(torch.zeros(2, 2), use_often), **settings)
    backward(model(), optimizer)
    assert model.weight.grad.tolist() == [[1000, 1000], [1000, 1000]]


def fused_step(layer):
    layer.weight.grad = -torch.ones(1, 1)
    SGD(layer.parameters(), lr=1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        lambda layer: layer.weight.data.add_(1),
        lambda layer: setattr(layer.weight, "data", torch.full((1, 1), 2.0)),
    ],
    ids=["step", "data write", "swap"],
)
def test_a_weight_that_changes_inside_a_region_is_cast_anew(change):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    x = torch.ones(1, 1, requires_grad=True)
    with mezzo.autocast("bf16"):
        before = layer(x)
        change(layer)
        after = layer(x)
    assert (before.item(), after.item()) == (1, 2)


def test_nested_regions_each_get_their_own_type():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, 1 + 2**-10)
    x = torch.ones(1, 1, requires_grad=True)
    with mezzo.autocast("bf16"):
        outer = layer(x)
        with mezzo.autocast("fp16"):
            inner = layer(x)
        again = layer(x)
    assert [y.dtype for y in (outer, inner, again)] == [torch.bfloat16, torch.half, torch.bfloat16]
    assert [y.item() for y in (outer, inner, again)] == [1, 1 + 2**-10, 1]


def test_gradients_arrive_after_a_pass_under_no_grad_in_the_same_region():
    layer = nn.Linear(2, 1)
    with mezzo.autocast("bf16"):
        with torch.no_grad():
            layer(torch.ones(2))
        layer(torch.ones(2)).sum().backward()
    assert layer.weight.grad.tolist() == [[1, 1]]


@pytest.mark.filterwarnings("ignore:mezzo has skipped")
def test_200_nan_losses_change_nothing_and_end_in_an_error(dtype):
    model, optimizer = prepared(mlp(), dtype=dtype)
    train(model, optimizer, range(8))
    before = snapshot(model, optimizer)
    errors = []
    for _ in range(200):
        backward(loss_of(model) * math.nan, optimizer)
        try:
            optimizer.step()
        except RuntimeError as error:
            errors.append(str(error))
        optimizer.zero_grad()
    assert "loss scaling cannot cure this" in errors[0]
    assert mezzo.stats(optimizer).loss_scale == (2**-14 if dtype == torch.half else 1)
    assert_identical(snapshot(model, optimizer), before)


def test_the_scale_goes_below_1_for_gradients_past_65504():
    model = Weight(torch.zeros(1), lambda weight: weight.float().sum() * 1e6)
    model, optimizer = prepared(model, SGD, lr=1e-6, dtype="fp16")
    for _ in range(25):
        step(model(), optimizer)
    # 1e6 / 16 is the first to fit, twenty halvings below 65,536.
    assert mezzo.stats(optimizer).loss_scale == 1 / 16
    assert model.weight.item() == pytest.approx(-5, rel=1e-3)


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_a_skipped_step_leaves_running_statistics_as_they_were(opt_level):
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
    model, optimizer = prepared(model, opt_level=opt_level, dtype="fp16", loss_scale=64)
    train(model, optimizer, range(2))
    before = snapshot(model, optimizer)
    assert model[1].num_batches_tracked == 2
    backward(model(torch.full((4, 8), 1e6)).sum(), optimizer)
    assert not model[1].running_var.isfinite().all()
    optimizer.step()
    assert_identical(snapshot(model, optimizer), before)


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_skipped_first_steps_raise_no_warning_from_the_scheduler(scheduler_first):
    model = Weight(torch.ones(1), lambda weight: weight.sum() * 3)
    optimizer = SGD(model.parameters(), lr=1)
    if not scheduler_first:
        mezzo.initialize(model, optimizer, dtype="fp16")
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    mezzo.initialize(model, optimizer, dtype="fp16")
    step(model(), optimizer)
    scheduler.step()  # Warnings are errors in these tests.
    for _ in range(3):
        step(model(), optimizer)
        if not mezzo.stats(optimizer).skipped:
            scheduler.step()
    assert mezzo.stats(optimizer).skipped_steps == 2
    assert model.weight.item() == 1 - 3 * (0.5 + 0.25)


@pytest.mark.parametrize("opt_level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("optimizer_first", [True, False])
def test_a_resumed_run_equals_the_unbroken_one(opt_level, dtype, optimizer_first):
    settings = {"opt_level": opt_level, "dtype": dtype}
    settings["loss_scale"] = mezzo.LossScale(2**20, growth_interval=3)
    unbroken = prepared(mlp(), **settings)
    train(*unbroken, range(10))
    resumed = prepared(mlp(seed=1), **settings)
    for which in (1, 0) if optimizer_first else (0, 1):
        resumed[which].load_state_dict(through_a_file(unbroken[which].state_dict()))
    train(*unbroken, range(10, 20))
    train(*resumed, range(10, 20))
    assert_identical(snapshot(*resumed), snapshot(*unbroken))
    assert mezzo.stats(resumed[1]) == mezzo.stats(unbroken[1])


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", 10000 ** -torch.linspace(0, 1, 4))

    def forward(self, how):
        positions = torch.arange(8192).type_as(self.inv_freq)
        if how == "outer":
            return torch.outer(positions, self.inv_freq)
        if how.startswith("i,"):
            return torch.einsum(how, positions, self.inv_freq)
        return positions[:, None] @ self.inv_freq[None]


@pytest.mark.parametrize("how", ["outer", "i,j->ij", "i,j", "i, j", "matmul"])
def test_rotary_positions_stay_distinct(how, dtype):
    angles = mezzo.initialize(Rotary(), dtype=dtype)(how)
    assert angles[:, 0].unique().numel() == 8192


def test_inputs_reach_the_model_unchanged(dtype):
    seen = []
    model = Weight(torch.ones(1), lambda weight, timesteps: seen.append(timesteps))
    timesteps = torch.tensor([988.4937, 987.1741])
    mezzo.initialize(model, dtype=dtype)(timesteps)
    assert seen[0] is timesteps


@pytest.mark.parametrize("value", [-1e8, torch.finfo(torch.float32).min, torch.tensor(-1e8)])
@pytest.mark.parametrize(
    "hide",
    [
        lambda scores, mask, value: scores.masked_fill(mask, value),
        lambda scores, mask, value: scores.masked_fill_(mask, value),
        lambda scores, mask, value: torch.where(mask, value, scores),
    ],
    ids=["masked_fill", "masked_fill_", "where"],
)
def test_a_mask_value_past_the_formats_range_masks(hide, value, dtype):
    mask = torch.tensor([[False, True], [True, True]])
    with mezzo.autocast(dtype):
        probabilities = hide(torch.ones(2, 2, dtype=dtype), mask, value).softmax(-1)
    assert probabilities.tolist() == [[1, 0], [0.5, 0.5]]


def rows():
    return torch.tensor([2, 0, 1])


def assign(x, y):
    x[rows()] = y
    return x


TWO_TENSOR_OPS = {
    "masked_scatter": lambda x, y: x.masked_scatter(rows() > 0, y),
    "masked_scatter_": lambda x, y: x.masked_scatter_(rows() > 0, y),
    "index_put": lambda x, y: x.index_put((rows(),), y),
    "x[i] = y": assign,
    "lerp": lambda x, y: x.lerp(y, 0.5),
    "lerp_": lambda x, y: x.lerp_(y, y),
    "index_add": lambda x, y: x.index_add(0, rows(), y),
    "index_copy_": lambda x, y: x.index_copy_(0, rows(), y),
    "scatter_add": lambda x, y: x.scatter_add(0, rows(), y),
    "cross": lambda x, y: torch.linalg.cross(x, y),
    "prelu": lambda x, y: F.prelu(-x[None], y),
    "dot": torch.dot,
}


@pytest.mark.parametrize("op", TWO_TENSOR_OPS)
@pytest.mark.parametrize("narrow", [0, 1])
def test_one_fp32_and_one_16_bit_tensor_work_together(op, narrow, dtype):
    tensors = [torch.tensor([1.0, 2, 3]), torch.tensor([4.0, 6, 8])]
    expected = TWO_TENSOR_OPS[op](*[tensor.clone() for tensor in tensors])
    tensors[narrow] = tensors[narrow].to(dtype)
    with mezzo.autocast(dtype):
        assert TWO_TENSOR_OPS[op](*tensors).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("op", "values"),
    [
        (torch.exp, [12.0]),
        (torch.sum, [60000.0, 60000]),
        (lambda x: x**2, [300.0]),
        (torch.linalg.vector_norm, [60000.0, 60000]),
        (lambda x: x.softmax(0), [60000.0, -60000]),
        (lambda x: x.log_softmax(0), [60000.0, -60000]),
        (lambda x: F.layer_norm(x, [4]), [800.0, -800, 0, 0]),
        (lambda x: F.rms_norm(x, [4]), [800.0, -800, 0, 0]),
    ],
    ids=["exp", "sum", "pow", "norm", "softmax", "log_softmax", "layer_norm", "rms_norm"],
)
def test_ops_that_overflow_in_fp16_are_safe_on_the_cpu(op, values):
    with mezzo.autocast("fp16"):
        actual = op(torch.tensor(values, dtype=torch.half))
    torch.testing.assert_close(actual.float(), op(torch.tensor(values)), rtol=2**-11, atol=0)


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_an_lstm_trains(opt_level, dtype):
    model, optimizer = prepared(nn.LSTM(2, 16, 2), lr=3e-2, opt_level=opt_level, dtype=dtype)
    x = torch.randn(10, 16, 2)
    losses = []
    for _ in range(60):
        losses.append(F.mse_loss(model(x)[0][1:, :, :2], x[:-1].tanh() / 2))
        step(losses[-1], optimizer)
    assert losses[-1] < losses[0] / 10


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("saved", [nn.Module.state_dict, mezzo.fp32_state_dict])
def test_tied_embeddings_stay_one_tensor_that_is_stepped_once(saved):
    source, _ = prepared(tied_model())
    state = through_a_file(saved(source))
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    model, optimizer = prepared(tied_model(), SGD, lr=0.5)
    model.load_state_dict(state)
    assert model[0].weight is model[1].weight
    before = mezzo.fp32_state_dict(model)["0.weight"]
    backward(model(torch.arange(5)).sum(), optimizer)
    (gradient,) = true_gradients(optimizer)
    optimizer.step()
    assert_identical(mezzo.fp32_state_dict(model)["1.weight"], before - 0.5 * gradient)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: through_a_file(model, weights_only=False)]
)
def test_a_copy_is_an_independent_model_with_the_same_masters(duplicate, dtype):
    model, optimizer = prepared(mlp(), dtype=dtype, loss_scale=8)
    train(model, optimizer, range(2))
    twin, masters, loss = duplicate(model), mezzo.fp32_state_dict(model), loss_of(model)
    train(model, optimizer, range(2))
    assert loss_of(twin) == loss != loss_of(model)
    assert_identical(mezzo.fp32_state_dict(twin), masters)


def test_an_ema_from_the_fp32_state_dict_moves(dtype):
    model = mezzo.initialize(Weight(torch.ones(1)), dtype=dtype)
    average = mezzo.fp32_state_dict(model)["weight"]
    model.weight.data.fill_(2)
    for _ in range(1000):
        average.lerp_(mezzo.fp32_state_dict(model)["weight"], 0.001)
    assert average.item() == pytest.approx(2 - 0.999**1000, abs=1e-4)


@pytest.mark.parametrize(
    "edit",
    [torch.Tensor.zero_, lambda w: w.clamp_(-0.125, 0.125), lambda w: w.copy_(torch.randn(999))],
    ids=["zero_", "clamp_", "copy_"],
)
@pytest.mark.parametrize("optimizer_type", [SGD, torch.optim.RMSprop])
def test_a_write_from_outside_wins_over_the_master(edit, optimizer_type, dtype):
    model, optimizer = prepared(Weight(torch.randn(999)), optimizer_type, dtype=dtype, loss_scale=1)
    step(model(), optimizer)
    edited = edit(model.weight.data).clone()
    step(model() * 0, optimizer)
    assert_identical(model.weight.data, edited)


def test_missing_gradients_added_groups_and_frozen_layers_behave_as_in_fp32(dtype):
    def run(with_mezzo):
        torch.manual_seed(0)
        model = nn.ModuleList(Weight(torch.randn(3)) for _ in range(4))
        always, sometimes, later, frozen = model
        frozen.weight.data = frozen.weight.data.to(dtype).float()
        frozen.requires_grad_(False)
        optimizer = torch.optim.AdamW([always.weight, sometimes.weight, frozen.weight], lr=0.1)
        if with_mezzo:
            mezzo.initialize(model, optimizer, dtype=dtype, loss_scale=4)
        for count in range(6):
            if count == 3:
                optimizer.add_param_group({"params": [later.weight], "lr": 0.01})
            loss = always() + frozen() + (sometimes() if count % 2 else 0) + later()
            model.zero_grad()
            backward(loss, optimizer) if with_mezzo else loss.backward()
            optimizer.step()
        return mezzo.fp32_state_dict(model)

    actual = run(with_mezzo=True)
    for name, expected in run(with_mezzo=False).items():
        assert relative_error(actual[name], expected) < 1e-6
