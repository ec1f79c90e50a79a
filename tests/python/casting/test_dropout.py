"""Dropout of large tensors, alone and inside attention, where mezzo draws the mask."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import mezzo
from toys import assert_identical, relative_error, saved_tensors

pytestmark = pytest.mark.usefixtures("route")
SHAPE = (301, 333)


def mask(probability=0.5, shape=SHAPE):
    with mezzo.autocast("bf16"):
        return F.dropout(torch.ones(shape), probability) != 0


def assert_chance(events, probability):
    """Within five standard deviations of the binomial's mean."""
    deviation = (probability * (1 - probability) / events.numel()) ** 0.5
    assert events.double().mean().item() == pytest.approx(probability, abs=5 * deviation)


@pytest.mark.parametrize("probability", [1e-4, 0.1, 0.5, 0.99])
def test_the_share_that_is_dropped_is_the_probability(probability):
    assert_chance(~mask(probability, (1001, 1001)), probability)


def test_elements_and_calls_are_independent():
    first, second = (mask(shape=(1 << 20,)) for _ in range(2))
    assert_chance(first == second, 0.5)
    for lag in (1, 2, 3, 8, 768, 1 << 16):
        assert_chance(first[lag:] == first[:-lag], 0.5)


def test_the_seed_decides_the_mask_and_the_threads_do_not():
    threads, masks = torch.get_num_threads(), []
    for seed, count in [(1, 1), (1, 3), (2, threads)]:
        torch.set_num_threads(count)
        torch.manual_seed(seed)
        masks.append(mask())
    assert masks[0].equal(masks[1])
    assert not masks[0].equal(masks[2])


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[:, ::2]])
def test_forward_and_every_backward_use_one_mask_and_none_is_saved(view, dtype):
    x = view(torch.rand(SHAPE).add(1).to(dtype)).requires_grad_()
    slope = torch.randn(x.shape, dtype=dtype, requires_grad=True)
    with mezzo.autocast(dtype), saved_tensors() as saved:
        y = F.dropout(x, 0.2)
    (first,) = torch.autograd.grad(y, x, slope, create_graph=True)
    (second,) = torch.autograd.grad(first, slope, x)
    (many,) = torch.autograd.grad(y, x, slope.expand(2, -1, -1), is_grads_batched=True)
    for actual, source in [(y, x), (first, slope), (second, x), (many[1], slope)]:
        assert_identical(actual, (source.float() * (y != 0) * 1.25).to(dtype))
    assert saved == []


def test_a_dropped_overflow_still_shows(dtype):
    with mezzo.autocast(dtype):
        assert not F.dropout(torch.full(SHAPE, torch.inf, dtype=dtype)).isfinite().any()


def test_an_fp32_region_and_evaluation_are_pytorchs_own():
    x = torch.randn(SHAPE)
    with mezzo.autocast("bf16"):
        assert F.dropout(x, training=False) is x
    torch.manual_seed(1)
    with mezzo.fp32():
        actual = F.dropout(x)
    torch.manual_seed(1)
    assert_identical(actual, F.dropout(x))


def attend(query, key, value, bias=None):
    return F.scaled_dot_product_attention(query, key, value, bias, 0.25, is_causal=bias is None)


@pytest.mark.parametrize("order", [1, 2])
def test_attention_drops_its_probabilities(order, dtype):
    inputs = [torch.randn(2, 3, 141, 16).to(dtype).requires_grad_() for _ in range(3)]
    wide = [x.detach().float().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    with mezzo.autocast(dtype), saved_tensors() as saved:
        actual = attend(*inputs)
    assert [t.shape for t in saved] == [x.shape for x in inputs]
    torch.manual_seed(1)
    kept = mask(0.25, (2, 3, 141, 141))
    scores = (wide[0] @ wide[1].mT / 4).where(torch.ones(141, 141).tril() > 0, -torch.inf)
    expected = (scores.softmax(-1) * kept / 0.75) @ wide[2]
    slope = torch.randn(actual.shape, dtype=dtype)

    def with_gradients(result, inputs):
        slopes = torch.autograd.grad(result, inputs, slope.to(result), create_graph=order == 2)
        if order == 2:
            slopes = torch.autograd.grad(sum(s.float().square().sum() for s in slopes), inputs)
        return [result, *slopes]

    pairs = zip(with_gradients(actual, inputs), with_gradients(expected, wide), strict=True)
    for ours, theirs in pairs:
        assert relative_error(ours, theirs) < order * torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_repeats_the_masks(reentrant):
    def block(x):
        return F.dropout(attend(x, x, attend(x, x, x), x[:, :, None, :, 0] * 2)).square()

    x = torch.randn(2, 3, 141, 32, dtype=torch.bfloat16, requires_grad=True)
    gradients = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        with mezzo.autocast("bf16"):
            y = run(x)
        y.sum().backward()
        gradients.append(x.grad)
        x.grad = None
    assert_identical(*gradients)
