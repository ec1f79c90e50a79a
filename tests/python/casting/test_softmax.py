"""What reads a softmax gets fp32, while backward keeps 16 bits. The oracle is fp32."""

import pytest
import torch
import torch.nn.functional as F
from torch import distributions
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import mezzo
from toys import relative_error, saved_tensors

pytestmark = pytest.mark.usefixtures("device")

SHAPES = {"classes": (5, 8), "attention": (2, 5, 8), "heads": (2, 2, 5, 8)}


def logits(shape, dtype, spread=8):
    """Many of their probabilities are too small for fp16, and some too close to 1 for bf16."""
    return (torch.randn(shape) * spread).clamp(-15, 15).to(dtype).requires_grad_()


def uniform(p):
    return torch.full(p.shape, 1 / 8)


READERS = {
    "log": torch.log,
    "log of a view": lambda p: p[..., 0].log(),
    "log of a copy": lambda p: p.clone().flatten()[::3].log(),
    "log of the complement": lambda p: (1.001 - p).log(),
    "entropy": lambda p: p * (p + 1e-8).log(),
    "xlogy": lambda p: torch.xlogy(uniform(p), p),
    "division": lambda p: (p / p.flip(-1)) ** 0.1,
    "kl_div": lambda p: F.kl_div(p.log(), uniform(p), reduction="none"),
    "simplex check": lambda p: distributions.Dirichlet(uniform(p) * 16).log_prob(p),
    "after a product": lambda p: p.log() + 0 * (p @ torch.eye(8)),
}


def assert_same_values_and_gradients(run, function, x):
    wide = x.detach().float().requires_grad_()
    actual, expected = run(x), function(wide)
    seed = torch.rand(expected.shape)
    assert relative_error(actual, expected) < 1e-5
    gradients = [torch.autograd.grad(y, z, seed)[0] for y, z in ((actual, x), (expected, wide))]
    assert relative_error(*gradients) < torch.finfo(x.dtype).eps


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_what_reads_a_softmax_gets_the_values_and_gradients_of_fp32(reader, shape, dtype):
    def function(x):
        return READERS[reader](x.softmax(-1))

    run = mezzo.autocast(dtype)(function)
    assert_same_values_and_gradients(run, function, logits(SHAPES[shape], dtype))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("how", ["after the region", "checkpointed", "over another dimension"])
def test_a_logarithm_elsewhere_is_exact_too(how, shape, dtype):
    def function(x):
        return x.softmax(0 if how == "over another dimension" else -1).log()

    region = mezzo.autocast(dtype)
    run = {
        "after the region": lambda x: region(F.softmax)(x, -1).log(),
        "checkpointed": region(lambda x: checkpoint(function, x, use_reentrant=False)),
    }.get(how, region(function))
    assert_same_values_and_gradients(run, function, logits(SHAPES[shape], dtype))


def test_multinomial_can_draw_what_is_too_rare_for_fp16():
    with mezzo.autocast("fp16"):
        rows = torch.tensor([[-60, 0, -60, -30], [-30, 0, -60, -60]], dtype=torch.half).softmax(-1)
        assert rows.multinomial(2).tolist() == [[1, 3], [1, 0]]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_softmax_saves_one_tensor_in_16_bits(shape, dtype):
    with mezzo.autocast(dtype), saved_tensors() as saved:
        logits(SHAPES[shape], dtype).softmax(-1)
    assert [(tensor.shape, tensor.dtype) for tensor in saved] == [(SHAPES[shape], dtype)]


@pytest.mark.parametrize("shape", [(2, 2, 8, 8), (2, 2, 5, 8), (2, 5, 8), (8, 8)], ids=str)
@pytest.mark.parametrize(
    "between",
    [lambda p, v: p, lambda p, v: p.type(v.dtype), lambda p, v: F.dropout(p, 0).view(p.shape)],
    ids=["nothing", "a cast", "a view"],
)
def test_attention_saves_its_probabilities_once_and_in_16_bits(shape, between, dtype, route):
    x, values = logits(shape, dtype, spread=1), torch.randn(8, 1, dtype=dtype, requires_grad=True)
    with mezzo.autocast(dtype), saved_tensors() as saved:
        y = between(x.softmax(-1), values) @ values
    assert list({t.data_ptr(): t.dtype for t in saved if t.numel() == x.numel()}.values()) == [
        dtype
    ]
    expected = x.float().softmax(-1) @ values.float()
    gradients = [torch.autograd.grad(z.square().sum(), (x, values)) for z in (y, expected)]
    assert max(map(relative_error, *gradients)) < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    "write", [lambda p: p.data.zero_(), lambda p: p.data.copy_(p * 0)], ids=["zero_", "copy_"]
)
def test_a_product_sees_a_write_to_the_probabilities(write, dtype):
    with mezzo.autocast(dtype):
        p = logits((8, 8), dtype).softmax(-1)
        write(p)
        assert not (p @ torch.ones(8, 1)).any()


def test_a_hook_on_the_probabilities_gets_the_products_gradient(dtype):
    with mezzo.autocast(dtype):
        p = logits((8, 8), dtype).softmax(-1)
        y = p @ torch.full((8, 1), 3.0)
    assert torch.autograd.grad(y.sum(), p)[0].unique().tolist() == [3]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("reader", [torch.square, lambda p: p @ torch.eye(8).cumsum(0)])
def test_a_softmax_has_a_second_derivative(reader, shape, dtype):
    def second(x, region):
        with region:
            y = reader(x.softmax(-1))
        (first,) = torch.autograd.grad(y.float().square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.float().square().sum(), x)[0]

    x = logits(SHAPES[shape], dtype, spread=1)
    expected = second(x.detach().float().requires_grad_(), torch.enable_grad())
    assert relative_error(second(x, mezzo.autocast(dtype)), expected) < 4 * torch.finfo(dtype).eps


def test_the_logits_may_be_written_to_afterwards(dtype):
    x = logits((5, 8), dtype, spread=1)
    with mezzo.autocast(dtype):
        copy = x.clone()
        p = copy.softmax(-1)
        copy.zero_()
    gradients = [torch.autograd.grad(q[:, 0].sum(), x)[0] for q in (p, x.float().softmax(-1))]
    assert relative_error(*gradients) < torch.finfo(dtype).eps


def test_only_self_attention_in_bf16_keeps_its_16_bits(dtype):
    with mezzo.autocast(dtype):
        kept = torch.ones(2, 2, 4, 4, dtype=dtype).softmax(-1).dtype
    assert kept == (torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)


@pytest.mark.parametrize("between", [lambda p: p.mean(0), lambda p: p.sum(0), torch.Tensor.double])
def test_a_logarithm_behind_another_op_gets_a_right_gradient_in_fp16(between):
    logits = (torch.randn(2, 8, 8) * 12).half()
    narrow, wide = logits.clone().requires_grad_(), logits.float().requires_grad_()
    with mezzo.autocast("fp16"):
        loss = between(narrow.softmax(-1)).log().sum()
    loss.backward()
    between(wide.softmax(-1)).log().sum().backward()
    torch.testing.assert_close(narrow.grad.float(), wide.grad, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("shape", [(2, 5, 8), (4, 64, 64)], ids=["torch's mask", "mezzo's mask"])
@pytest.mark.parametrize("place", ["in the region", "after it"])
def test_a_logarithm_behind_dropout_gets_the_gradient_of_fp32(shape, place, dtype):
    x = logits(shape, dtype)
    with mezzo.autocast(dtype):
        p = F.dropout(x.softmax(-1), 0.25)
        y = (p + 1e-20).log() if place == "in the region" else None
    y = (p + 1e-20).log() if y is None else y
    wide = x.detach().float().requires_grad_()
    expected = (wide.softmax(-1) * (p != 0) / 0.75 + 1e-20).log()
    gradients = [torch.autograd.grad(z.sum(), each)[0] for z, each in ((y, x), (expected, wide))]
    assert relative_error(*gradients) < torch.finfo(dtype).eps


def test_attention_with_dropout_keeps_no_fp32_probabilities(dtype):
    with mezzo.autocast(dtype):
        p = logits((2, 5, 8), dtype).softmax(-1)
        memory = StorageWeakRef(p.untyped_storage())
        y = F.dropout(p, 0.25) @ torch.ones(8, 1)
        del p
        y = y * 2
        assert memory.expired()
