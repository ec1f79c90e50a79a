"""What a GPU's kernels, threads and memory could get wrong, and the CPU's must not either."""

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
    saved_tensors,
    snapshot,
    step,
    train,
    true_gradients,
)

pytestmark = pytest.mark.usefixtures("device")

FP32_THROUGHOUT = mezzo.Policy(rules=[{"class": "fp32"}])


def test_forces_of_a_module_in_fp32_are_fp32s(dtype):
    """As in force fields and gradient penalties, whose forward pass holds a backward pass."""

    def forces(weight, x):
        return torch.autograd.grad(model.net(x).sum(), x, create_graph=True)[0]

    model = Weight(torch.ones(1), forces)
    model.net = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    x = torch.randn(32, 64, requires_grad=True)
    expected = model(x)
    policy = mezzo.Policy(rules=[{"scope": "net", "class": "fp32"}])
    assert_identical(mezzo.initialize(model, dtype=dtype, policy=policy)(x), expected)


def test_a_loop_inside_one_region_does_not_overflow_an_fp32_layer():
    settings = {"dtype": "fp16", "policy": FP32_THROUGHOUT, "loss_scale": 1024}
    model, optimizer = prepared(nn.Linear(64, 64), **settings)
    with mezzo.autocast("fp16"):
        step(model(torch.randn(256, 64)).square().sum(), optimizer)
    assert not mezzo.stats(optimizer).skipped


@pytest.mark.parametrize(
    "solve",
    [
        torch.linalg.cholesky,
        lambda a: torch.linalg.solve(a, a[0].detach()),
        lambda a: torch.linalg.eigh(a)[1].square(),
        lambda a: torch.linalg.qr(a)[0],
    ],
    ids=["cholesky", "solve", "eigh", "qr"],
)
def test_a_backward_formula_of_products_and_solvers_is_not_cast(solve):
    root, seed = torch.randn(2, 8, 8)
    a = (root @ root.T + torch.eye(8)).requires_grad_()
    expected = torch.autograd.grad((solve(a) * seed).sum(), a)
    with mezzo.autocast("bf16"):
        actual = torch.autograd.grad((solve(a) * seed).sum(), a)
    torch.testing.assert_close(actual, expected)


def test_backward_inside_torchs_own_autocast_is_still_torchs_business(device):
    with mezzo.autocast("bf16"):
        pass
    a, b = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8)
    y = (a @ b).sum()
    with torch.autocast(device, torch.bfloat16):
        (gradient,) = torch.autograd.grad(y, a)
    assert_identical(gradient, gradient.bfloat16().float())


def rows(count=1000):
    return torch.zeros(count, dtype=torch.long)


# Each reads the first element of a 1 by 1 by 2 by 2 tensor many times.
READERS = {
    "index": lambda x: x.flatten()[rows()],
    "index_select": lambda x: x.index_select(3, rows()),
    "gather": lambda x: x.flatten().gather(0, rows()),
    "take": lambda x: x.take(rows()),
    "take_along_dim": lambda x: x.flatten().take_along_dim(rows(), 0),
    "repeat_interleave": lambda x: x.flatten().repeat_interleave(rows(4) + 1000),
    "repeat_interleave, evenly": lambda x: x.repeat_interleave(1000),
    "embedding": lambda x: F.embedding(rows(), x[0, 0]),
    "replicate": lambda x: F.pad(x, (31, 0, 31, 0), mode="replicate"),
    "bilinear": lambda x: F.interpolate(x, size=(64, 64), mode="bilinear"),
}


@pytest.mark.parametrize("name", READERS)
def test_the_gradient_of_an_activation_that_is_read_1000_times_adds_up(name):
    def gradient(x):
        return torch.autograd.grad(READERS[name](x * 1).float().sum(), x)[0]

    x = torch.ones(1, 1, 2, 2, requires_grad=True)
    expected = gradient(x)
    with mezzo.autocast("bf16"):
        assert_identical(gradient(x.bfloat16()), expected.bfloat16())
    assert expected.max() >= 1000


@pytest.mark.parametrize("mode", ["max", "sum", "mean"])
@pytest.mark.parametrize("frozen", [False, True])
def test_an_embedding_bag_trains(mode, frozen, dtype):
    def gradients(bag, kind):
        weights = torch.ones(1, 2, dtype=kind, requires_grad=True)
        y = bag(torch.tensor([[1, 2]]), per_sample_weights=weights if mode == "sum" else None)
        loss = y.sum() + weights.sum()
        return torch.autograd.grad(loss, [weights] if frozen else [weights, bag.weight])

    plain = nn.EmbeddingBag.from_pretrained(torch.arange(12.0).view(3, 4), frozen, mode=mode)
    actual = gradients(mezzo.initialize(copy.deepcopy(plain), dtype=dtype), dtype)
    assert_identical([g.float() for g in actual], list(gradients(plain, torch.float32)))


@pytest.mark.parametrize("optimizer_type", [torch.optim.Adam, torch.optim.RMSprop])
def test_a_generators_overflow_leaves_no_trace_in_its_critics_statistics(optimizer_type):
    settings = {"dtype": "fp16", "loss_scale": mezzo.LossScale(8)}
    generator, its_optimizer = prepared(nn.Linear(4, 4), optimizer_type, **settings)
    critic = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    critic, optimizer = prepared(critic, optimizer_type, **settings)
    for size in (1, 1, 1e6, 1):
        step(critic(torch.randn(8, 4)).square().mean(), optimizer)
        step(critic(generator(torch.randn(8, 4) * size)).square().mean(), its_optimizer)
        optimizer.zero_grad()
    assert mezzo.stats(its_optimizer).skipped_steps == 1
    assert critic.eval()(torch.ones(1, 4)).isfinite().all()


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_spoilt_buffer_of_any_type_and_layout_is_put_back(kind, stride):
    def forward(weight, x):
        model.total[-1] += x
        return weight.sum() * x

    model = Weight(torch.ones(1), forward)
    model.register_buffer("total", torch.zeros(5000 * stride, dtype=kind)[::stride])
    model, optimizer = prepared(model)
    for x in (1, 2, math.inf, 4):
        step(model(x), optimizer)
    assert model.total[-2:].tolist() == [0, 7]


NORMS = {
    "layer": lambda: nn.LayerNorm(8),
    "layer without bias": lambda: nn.LayerNorm(8, bias=False),
    "rms": lambda: nn.RMSNorm(8),
    "group": lambda: nn.GroupNorm(2, 6),
    "batch": lambda: nn.BatchNorm1d(6),
    "instance": lambda: nn.InstanceNorm1d(6, affine=True),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norms_weights_and_their_gradients_are_not_rounded(name, dtype):
    norm = NORMS[name]()
    for weight in norm.parameters():
        nn.init.uniform_(weight, 1, 2)
    x, seed = torch.randn(2, 512, 6, 8).to(dtype)
    seed = seed * 1024  # The sums pass fp16's range.
    expected = norm(x.float())
    with mezzo.autocast(dtype):
        actual = norm(x)
    assert (actual != expected.to(dtype)).float().mean() < 0.01
    ours = torch.autograd.grad(actual, list(norm.parameters()), seed)
    theirs = torch.autograd.grad(expected, list(norm.parameters()), seed.float())
    assert max(map(relative_error, ours, theirs)) < 1e-5


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_has_first_and_second_derivatives(name, dtype):
    def derivatives(x):
        (plain,) = torch.autograd.grad((norm(x) * seed).sum(), x)
        (slope,) = torch.autograd.grad((norm(x) * seed).sum(), x, create_graph=True)
        return plain, *torch.autograd.grad(slope.float().square().sum(), (x, norm.weight))

    norm, x, seed = NORMS[name](), torch.randn(4, 6, 8).to(dtype), torch.randn(4, 6, 8)
    expected = derivatives(x.float().requires_grad_())
    with mezzo.autocast(dtype):
        actual = derivatives(x.requires_grad_())
    assert max(map(relative_error, actual, expected)) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    "hide",
    [lambda x, mask, value: torch.where(mask, value, x), torch.masked_fill],
    ids=["where", "masked_fill"],
)
def test_a_mask_value_that_lies_on_the_cpu_masks(hide, dtype):
    value = torch.tensor(torch.finfo(torch.float32).min, device="cpu")
    with mezzo.autocast(dtype):
        scores = hide(torch.ones(2, dtype=dtype), torch.ones(2, dtype=torch.bool), value)
        assert scores.softmax(0).tolist() == [0.5, 0.5]


def test_a_write_that_autograd_misses_reaches_earlier_uses_as_in_fp32():
    def gradient():
        weight, x = torch.ones(2, 2), torch.ones(1, 2, requires_grad=True)
        first = F.linear(x, weight)
        weight.data.mul_(3)
        return torch.autograd.grad((first + F.linear(x, weight)).sum(), x)[0]

    assert_identical(mezzo.autocast("bf16")(gradient)(), gradient())


def test_a_tensor_in_the_place_of_a_freed_one_gets_its_own_cast():
    x = torch.ones(1, 2, requires_grad=True)
    with mezzo.autocast("bf16"):
        total = sum(F.linear(x, torch.full((2, 2), float(n))).sum() for n in range(10))
    assert torch.autograd.grad(total, x)[0].tolist() == [[90, 90]]


def flattened(rnn):
    """As cuDNN lays the weights out, also where there is no cuDNN."""
    if len(blocks_of(rnn.parameters())) > 1:
        block = nn.utils.parameters_to_vector(rnn.parameters()).detach()
        nn.utils.vector_to_parameters(block, rnn.parameters())
    return rnn


def blocks_of(tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("bias", [True, False])
def test_an_rnns_weights_stay_in_one_block(kind, bias, dtype):
    plain = flattened(kind(8, 8, 2, bias=bias))
    model = mezzo.initialize(flattened(copy.deepcopy(plain)), dtype=dtype)
    assert len(blocks_of(model.parameters())) == 1
    assert_identical(mezzo.fp32_state_dict(model), plain.state_dict())
    x = torch.randn(5, 3, 8)
    assert relative_error(model(x)[0], plain(x)[0]) < 2 * torch.finfo(dtype).eps


@pytest.mark.only_on("cuda")
def test_the_casts_of_an_rnns_weights_lie_in_one_block(dtype):
    rnn, x = flattened(nn.LSTM(8, 8, 2)), torch.randn(5, 3, 8)
    with mezzo.autocast(dtype), saved_tensors() as saved:
        y = rnn(x)[0]
    assert len(blocks_of(t for t in saved if t.shape == (32, 8))) == 1
    ours = torch.autograd.grad(y.sum(), list(rnn.parameters()))
    theirs = torch.autograd.grad(rnn(x)[0].sum(), list(rnn.parameters()))
    assert max(map(relative_error, ours, theirs)) < 4 * torch.finfo(dtype).eps


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("optimizer_type", [torch.optim.SGD, torch.optim.RMSprop])
def test_masters_follow_the_model_to_another_device_and_back(optimizer_type, dtype):
    def run(moves):
        model = nn.Sequential(mlp(), nn.BatchNorm1d(4))
        model, optimizer = prepared(model, optimizer_type, dtype=dtype, loss_scale=8)
        train(model, optimizer, range(2))
        for device in moves:
            model.to(device)
            masters = optimizer.state_dict()["mezzo"]["masters"]
            assert [master.device.type for master in masters.values()] == [device] * 4
        train(model, optimizer, range(2))
        return snapshot(model, optimizer)

    assert_identical(run(["cpu", "cuda"]), run([]))


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("factor", [1, math.inf])
def test_a_model_may_move_in_the_middle_of_a_step(factor, dtype):
    def run(moves):
        model = nn.Sequential(mlp(), nn.BatchNorm1d(4))
        model, optimizer = prepared(model, dtype=dtype, loss_scale=8)
        for seed in range(4):
            backward(loss_of(model, seed) * factor, optimizer)
            for device in moves:
                model.to(device)
        optimizer.step()
        assert model[1].num_batches_tracked.item() == (4 if factor == 1 else 0)
        return snapshot(model, optimizer)

    assert_identical(run(["cpu", "cuda"]), run([]))


@pytest.mark.only_on("cuda")
def test_a_model_may_move_to_the_gpu_after_initialize(dtype):
    with torch.device("cpu"):
        model, optimizer = prepared(mlp(), dtype=dtype, loss_scale=8)
        twin = mlp()
    twin, twins_optimizer = prepared(twin.cuda(), dtype=dtype, loss_scale=8)
    train(model.cuda(), optimizer, range(3))
    train(twin, twins_optimizer, range(3))
    assert_identical(snapshot(model, optimizer), snapshot(twin, twins_optimizer))


def test_a_hook_of_the_users_on_a_weight_leaves_the_sums_exact():
    model, optimizer = prepared(Weight(torch.zeros(1)))
    backward(model(), optimizer)
    model.weight.register_hook(lambda gradient: 2 * gradient)
    for _ in range(999):
        model().backward()
    assert model.weight.grad.item() == 2000  # 1,999, rounded.


def test_a_hook_that_comes_just_before_backward_leaves_the_gradient_true():
    model, optimizer = prepared(nn.Linear(1, 1), dtype="fp16", loss_scale=64)
    with mezzo.scale_loss(model(torch.ones(1)).sum(), optimizer) as scaled:
        model.weight.register_hook(lambda gradient: gradient)
        scaled.backward()
    assert [gradient.item() for gradient in true_gradients(optimizer)] == [1, 1]


def test_a_group_norm_without_weights_keeps_the_digits_of_its_mean():
    x = (30 + torch.randn(64, 6, 8)).bfloat16()
    with mezzo.autocast("bf16"):
        actual = F.group_norm(x, 2)
    assert relative_error(actual, F.group_norm(x.float(), 2)) < 2**-8


def test_an_rnns_gradient_follows_the_dropout_of_its_own_call():
    """With ReLUs and no biases, the output is the input times its gradient."""
    rnn = mezzo.initialize(nn.RNN(8, 8, 2, "relu", bias=False, dropout=0.5))
    inputs = [torch.randn(3, 16, 8, requires_grad=True) for _ in range(3)]
    for x, y in [(x, rnn(x)[0].sum()) for x in inputs]:
        assert (torch.autograd.grad(y, x)[0] * x).sum().item() == pytest.approx(y.item(), rel=0.02)


def test_an_optimizer_that_does_not_fuse_skips_without_a_trace(dtype):
    model = nn.Sequential(mlp(), nn.BatchNorm1d(4))
    model, optimizer = prepared(model, torch.optim.NAdam, dtype=dtype, loss_scale=8)
    train(model, optimizer, range(2))
    before = snapshot(model, optimizer)
    step(loss_of(model) * math.inf, optimizer)
    assert_identical(snapshot(model, optimizer), before)
