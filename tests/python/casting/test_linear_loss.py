"""`F.linear_cross_entropy` in chunks, against whole logits in fp32 from the same rounded inputs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import mezzo
from toys import assert_identical, prepared, relative_error, step

pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.skipif(torch.__version__ < "2.13", reason="it has no linear_cross_entropy"),
]

ROWS, WIDTH, CLASSES = 701, 24, 131


def operands(dtype):
    tensors = (torch.randn(ROWS, WIDTH), torch.randn(CLASSES, WIDTH) / 4, torch.randn(CLASSES))
    return [each.to(dtype).requires_grad_() for each in tensors]


def targets():
    return torch.randint(CLASSES, (ROWS,)).masked_fill(torch.rand(ROWS) < 0.2, -100)


def chunked(x, weight, bias, target, /, **options):
    return F.linear_cross_entropy(x, weight, target, linear_bias=bias, **options)


def whole(x, weight, bias, target, /, **options):
    return F.cross_entropy(F.linear(x.float(), weight.float(), bias.float()), target, **options)


def with_gradients(loss, inputs, **options):
    slopes = torch.linspace(100, 300, loss.numel()).view_as(loss)
    return [
        loss,
        *torch.autograd.grad(loss, inputs, slopes / (1 + 99 * (loss.sum() > 50)), **options),
    ]


def assert_within_roundings(actual, expected, dtype, count=1.5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert relative_error(ours, theirs) < count * torch.finfo(dtype).eps / 2


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("variant", ["plain", "weighted", "smoothed", "ignoring a class"])
def test_the_loss_and_its_gradients_are_fp32s_within_rounding(variant, reduction, dtype):
    inputs, target = operands(dtype), targets()
    options = {"reduction": reduction} | {
        "plain": {},
        "weighted": {"weight": torch.rand(CLASSES)},
        "smoothed": {"label_smoothing": 0.2},
        "ignoring a class": {"ignore_index": 0},
    }[variant]
    target = target.clamp(0) if "ignore_index" in options else target
    with mezzo.autocast(dtype):
        loss = chunked(*inputs, target, **options)
    assert (loss.dtype, loss.grad_fn.name()) == (torch.float32, "_LinearLossBackward")
    expected = with_gradients(whole(*inputs, target, **options), inputs)
    assert_within_roundings(with_gradients(loss, inputs), expected, dtype)


def test_the_weights_gradient_does_not_stall_over_many_chunks():
    x = torch.ones(128 * 600, 2, dtype=torch.bfloat16)
    weight = torch.zeros(32, 2, dtype=torch.bfloat16, requires_grad=True)
    with mezzo.autocast("bf16"):
        loss = chunked(x, weight, None, torch.zeros(len(x), dtype=torch.int64), reduction="sum")
    loss.backward()
    assert weight.grad[1].tolist() == [len(x) / 32] * 2


@pytest.mark.only_on("cpu")
def test_no_tensor_is_nearly_as_large_as_the_logits(dtype):
    x, weight = torch.randn(4096, 16, requires_grad=True), torch.randn(2000, 16, requires_grad=True)
    with profile(profile_memory=True, acc_events=True) as events:
        with mezzo.autocast(dtype):
            loss = chunked(x, weight, None, torch.randint(2000, (4096,)))
        loss.backward()
    largest = max(event.cpu_memory_usage for event in events.events() if "aten::" in event.name)
    assert 128 * 2000 * 2 <= largest < 4096 * 2000 / 4


def test_a_second_backward_pass_and_a_second_derivative():
    inputs, target = operands(torch.bfloat16), targets()
    with mezzo.autocast("bf16"):
        actual = chunked(*inputs, target)
    results = []
    for loss in (actual, whole(*inputs, target)):
        again = [with_gradients(loss, inputs, retain_graph=True)[2] for _ in range(2)]
        slopes = torch.autograd.grad(loss, inputs[0], create_graph=True)[0]
        results.append([*again, *torch.autograd.grad(slopes.float().square().sum(), inputs[1])])
    assert_within_roundings(*results, torch.bfloat16, 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_activation_checkpointing(reentrant, dtype):
    results = []
    for run in (chunked, lambda *a: checkpoint(chunked, *a, use_reentrant=reentrant)):
        torch.manual_seed(0)
        inputs = operands(dtype)
        with mezzo.autocast(dtype):
            loss = run(*inputs, targets())
        (loss * 256).backward()
        results.append([loss, *(each.grad for each in inputs)])
    assert_identical(*results)


def test_the_policy_decides_the_type_of_the_products():
    inputs, target = operands(torch.float32), targets()
    with mezzo.autocast("bf16", mezzo.Policy(fp32=["linear"])):
        loss = chunked(*inputs, target)
    expected = with_gradients(whole(*inputs, target), inputs)
    torch.testing.assert_close(with_gradients(loss, inputs), expected, rtol=1e-4, atol=1e-5)


def test_the_mean_of_no_rows_is_nan_with_gradients_of_zero():
    inputs = operands(torch.bfloat16)
    with mezzo.autocast("bf16"):
        loss = chunked(*inputs, torch.full((ROWS,), -100))
    assert loss.isnan()
    assert not any(each.any() for each in torch.autograd.grad(loss, inputs))


@pytest.mark.only_on("cpu")
def test_mistakes_get_pytorchs_own_errors():
    x, weight, bias = operands(torch.bfloat16)
    with mezzo.autocast("bf16"):
        with pytest.raises(IndexError, match=f"Target {CLASSES} is out of bounds"):
            chunked(x, weight, bias, torch.full((ROWS,), CLASSES))
        with pytest.raises(RuntimeError, match="expected equal input and linear_weight"):
            chunked(x[:, 1:], weight, bias, targets())
        with pytest.raises(TypeError, match="smoothing"):
            chunked(x, weight, bias, targets(), smoothing=0.1)


def test_outside_a_region_it_is_pytorchs_own():
    mezzo.autocast("bf16")
    inputs, target = operands(torch.float32), targets()
    assert_identical(chunked(*inputs, target), whole(*inputs, target))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_torchs_module_trains_as_in_fp32(level, dtype):
    x, target = torch.randn(ROWS, WIDTH), targets().clamp(0)
    plain, layer = (nn.LinearCrossEntropyLoss(WIDTH, CLASSES) for _ in range(2))
    layer.load_state_dict(plain.state_dict())
    before = plain.linear.weight.detach().clone()
    _, optimizer = prepared(layer, torch.optim.SGD, 1, opt_level=level, dtype=dtype)
    step(layer(x, target), optimizer)
    plain(x, target).backward()
    change = before - mezzo.fp32_state_dict(layer)["linear.weight"]
    assert relative_error(change, plain.linear.weight.grad) < torch.finfo(dtype).eps
