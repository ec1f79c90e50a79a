"""Products and the other ops with routes of their own, against fp32 on the same rounded inputs."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import mezzo
from mezzo._extension import native
from toys import assert_identical, relative_error, run_python, saved_tensors

sdpa = F.scaled_dot_product_attention
HEADS = [(2, 4, 9, 16)] * 3
MASK = torch.linspace(-3, 0, 81).view(9, 9)
ROWS = torch.tensor([[0, 2, 2], [5, 2, 1]])


def rnn(op, gates, **options):
    def run(x, state, *weights):
        state = (state, state * 2) if op is torch.lstm else state
        return op(x, state, weights, False, 2, options.get("dropout", 0), True, False, False)[0]

    return run, [(7, 3, 8), (2, 3, 8), *[(8 * gates, 8)] * 4]


# Each op with the shapes of its floating inputs.
PRODUCTS = {
    "linear": (F.linear, [(3, 7, 33), (19, 33), (19,)]),
    "linear of a vector": (F.linear, [(33,), (19, 33)]),
    "addmm": (lambda c, a, b: torch.addmm(c, a.T, b, beta=0.5, alpha=2), [(9, 1), (5, 9), (5, 7)]),
    "baddbmm": (torch.baddbmm, [(9, 7), (3, 9, 5), (3, 5, 7)]),
    "matmul": (torch.matmul, [(2, 1, 9, 5), (3, 5, 7)]),
    "matmul with itself": (lambda a: a @ a.T, [(9, 5)]),
    "mv": (torch.mv, [(9, 5), (5,)]),
    "einsum": (lambda a, b: torch.einsum("bij,bkj->bik", a, b), [(2, 9, 5), (2, 7, 5)]),
    "bilinear": (F.bilinear, [(4, 5), (4, 6), (7, 5, 6)]),
    "conv1d": (lambda x, w: F.conv1d(x, w, padding="same"), [(2, 4, 19), (6, 4, 3)]),
    "conv2d": (lambda *a: F.conv2d(*a, 2, 1, 1, 2), [(2, 4, 9, 9), (6, 2, 3, 3), (6,)]),
    "conv_transpose2d": (lambda *a: F.conv_transpose2d(*a, 2), [(2, 4, 5, 5), (4, 3, 3, 3), (3,)]),
    "conv3d": (F.conv3d, [(2, 5, 5, 5), (3, 2, 2, 2, 2)]),
    "attention": (lambda *a: sdpa(*a, is_causal=True), HEADS),
    "masked attention": (lambda *a: sdpa(*a, MASK > -2.9, scale=0.1), HEADS),
    "biased attention": (lambda *a: sdpa(*a, MASK), HEADS),
    "attention with dropout": (lambda *a: sdpa(*a, dropout_p=0.5, is_causal=True), HEADS),
    "attention with a learnt bias": (sdpa, [(4, 9, 16), (4, 9, 16), (4, 9, 16), (9, 9)]),
    "grouped attention": (
        lambda *a: sdpa(*a, dropout_p=0.5, enable_gqa=True),
        [(2, 4, 9, 16), (2, 2, 9, 16), (2, 2, 9, 16)],
    ),
    "lstm": rnn(torch.lstm, 4),
    "gru with dropout": rnn(torch.gru, 3, dropout=0.5),
    "rnn": rnn(torch.rnn_tanh, 1),
}
OTHERS = {
    "layer_norm": (lambda x, w, b: F.layer_norm(x, [3, 16], w, b), [(5, 3, 16), (3, 16), (3, 16)]),
    "layer_norm with a bias alone": (lambda x, b: F.layer_norm(x, [16], None, b), [(5, 16), (16,)]),
    "rms_norm": (lambda x, w: F.rms_norm(x, [16], w, 1e-5), [(5, 16), (16,)]),
    "embedding": (lambda w: F.embedding(ROWS, w, 5, scale_grad_by_freq=True), [(7, 16)]),
    "index": (lambda w: w[ROWS], [(7, 16)]),
}
ALL = PRODUCTS | OTHERS


def inputs_for(shapes, dtype):
    return [(torch.randn(shape) / 2).to(dtype).requires_grad_() for shape in shapes]


def differentiate(op, inputs, order, region):
    """The result, then the gradients of the given order."""
    torch.manual_seed(1)
    with region:
        result = op(*inputs)
    loss = (result.float() * torch.randn(result.shape).bfloat16()).sum()
    if order == 2:
        slopes = torch.autograd.grad(result.float().sin().sum(), inputs, create_graph=True)
        loss = sum(slope.float().square().sum() for slope in slopes) / 256
    return [result, *torch.autograd.grad(loss, inputs)]


def check(name, dtype, order, roundings):
    op, shapes = ALL[name]
    inputs = inputs_for(shapes, dtype)
    wide = [x.detach().float().requires_grad_() for x in inputs]
    actual = differentiate(op, inputs, order, mezzo.autocast(dtype))
    expected = differentiate(op, wide, order, torch.enable_grad())
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == dtype
        assert relative_error(ours, theirs) < roundings * torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("name", ALL)
def test_results_and_gradients_are_fp32s_within_rounding(name, dtype, widened):
    check(name, dtype, order=1, roundings=2 if "attention" in name else 1)


@pytest.mark.parametrize("name", ALL)
def test_they_are_close_with_pytorchs_own_bf16_kernels_too(name):
    native.force_widening(False)
    try:
        check(name, torch.bfloat16, order=1, roundings=8)
    finally:
        native.force_widening(None)


# PyTorch has no second derivative of these in fp32 either.
FIRST_ORDER = {"attention", "masked attention", "biased attention", "layer_norm with a bias alone"}


@pytest.mark.parametrize("name", [name for name in ALL if name not in FIRST_ORDER])
def test_double_backward(name, dtype, widened):
    check(name, dtype, order=2, roundings=8)


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_widened_route_saves_no_fp32_tensor_of_any_size(name, dtype, widened):
    op, shapes = PRODUCTS[name]
    with mezzo.autocast(dtype), saved_tensors() as saved:
        op(*inputs_for(shapes, torch.float32))
    # Attention keeps one statistic for each query, and the caller's own mask.
    wide = [t.shape for t in saved if t.dtype == torch.float32 and t.shape not in {(2, 4, 9)}]
    assert saved
    assert wide == ([MASK.shape] if name == "biased attention" else [])


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        words = ("mm", "mv", "conv", "attention", "rnn", "trilinear")
        if any(word in func.__name__ for word in words):
            self.types.add(args[0].dtype)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", PRODUCTS)
def test_no_16_bit_product_reaches_pytorchs_kernels(name, dtype, widened):
    op, shapes = PRODUCTS[name]
    with Products() as products:
        differentiate(op, inputs_for(shapes, dtype), 1, mezzo.autocast(dtype))
    assert products.types == {torch.float32}


@given(st.tuples(*[st.integers(0, 40)] * 3), st.booleans(), st.integers(1, 2))
def test_a_product_of_whole_numbers_is_exact_for_any_size_and_stride(sizes, transposed, stride):
    rows, depth, columns = sizes
    a = torch.randint(-4, 5, (rows, depth * stride)).half()[:, ::stride]
    b = torch.randint(-4, 5, (depth, columns)).half()
    b = b.T.contiguous().T if transposed else b
    with mezzo.autocast("fp16"):
        assert_identical(a @ b, (a.double() @ b.double()).half())


def test_a_nan_addend_does_not_get_past_a_beta_of_zero(widened):
    with mezzo.autocast("bf16"):
        assert torch.addmm(torch.tensor(torch.nan), *torch.ones(2, 1, 1), beta=0).item() == 1


def test_wrong_shapes_get_pytorchs_own_error(widened):
    with mezzo.autocast("bf16"), pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.ones(2, 3) @ torch.ones(2, 3)


def test_a_recomputation_leaves_the_random_numbers_alone(widened):
    op, shapes = PRODUCTS["gru with dropout"]
    with mezzo.autocast("bf16"):
        result = op(*inputs_for(shapes, torch.float32))
    torch.rand(1)
    state = torch.get_rng_state()
    result.sum().backward()
    assert_identical(torch.get_rng_state(), state)


def test_mezzo_says_once_that_the_routes_products_are_no_faster():
    result = run_python("""
        import warnings, torch, mezzo
        warnings.simplefilter("always")
        for _ in range(2):
            with mezzo.autocast("fp16"):
                torch.ones(2, 2) @ torch.ones(2, 2)
            mezzo.initialize(torch.nn.Linear(2, 2), dtype="fp16")(torch.ones(2))
    """)
    assert result.stderr.count("no faster than fp32") == 1
