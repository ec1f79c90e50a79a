"""mezzo's own kernels, against PyTorch in fp32 on the same rounded inputs."""

import contextlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.profiler import profile

import mezzo
from mezzo._extension import native
from toys import assert_identical, relative_error, saved_tensors

sdpa = F.scaled_dot_product_attention
FLAGS = Path("/proc/cpuinfo").read_text().split()
HAS_OWN_BF16_PRODUCTS = "avx512_bf16" in FLAGS and "amx_bf16" not in FLAGS

CLASSES = 67
TARGETS = torch.tensor([0, 66, -100, 5, 5, 31, -100, 64, 9, 1, 2, 3])
WEIGHTS = torch.linspace(0.5, 2, CLASSES)
PADDING = torch.arange(150) < torch.tensor([150, 31]).view(2, 1, 1, 1)
BIAS = torch.linspace(-3, 0, 150 * 141).view(150, 141).T


@pytest.fixture(
    autouse=True,
    params=[True, False][: 1 + HAS_OWN_BF16_PRODUCTS],
    ids=["widened", "native"][: 1 + HAS_OWN_BF16_PRODUCTS],
)
def own_kernels(request):
    """Winograd's convolutions exist only on the widened route."""
    name = request.node.callspec.params.get("name", "")
    native.force_widening(request.param or "conv 3x3" in name or None)
    yield
    native.force_widening(None)


def entropy(**options):
    return lambda logits: F.cross_entropy(logits, TARGETS, **options), [(12, CLASSES)]


def conv(images, filters, last=False, **options):
    layout = torch.channels_last if last else torch.contiguous_format

    def run(x, weight, bias):
        result = F.conv2d(x.contiguous(memory_format=layout), weight, bias, **options)
        assert result.is_contiguous(memory_format=layout)
        return result

    return run, [images, filters, filters[:1]]


def batch_norm(shape, affine=True, trains=True):
    def run(x, *parameters):
        means, variances = torch.linspace(-1, 1, shape[1]), torch.linspace(0.5, 2, shape[1])
        return F.batch_norm(x, means, variances, *parameters, training=trains, eps=0.5)

    return run, [shape, *[shape[1:2]] * (2 * affine)]


def recurrent(kind, lengths=None, **options):
    """The module as a function of its input, first states and weights."""
    module = kind(5, 19, 2, **options)
    names, weights = zip(*module.named_parameters(), strict=True)
    count = 2 if kind is nn.LSTM else 1

    def run(x, *rest):
        states = rest[:count] if count == 2 else rest[0]
        x = x if lengths is None else pack_padded_sequence(x, lengths)
        weights = {name: w / 2 for name, w in zip(names, rest[count:], strict=True)}
        output, last = torch.func.functional_call(module, weights, (x, states))
        results = [output if lengths is None else output.data, *(last if count == 2 else [last])]
        return torch.cat([result.flatten() for result in results])

    state = (4 if module.bidirectional else 2, 4 if module.batch_first else 3, 19)
    return run, [(4, 3, 5), *[state] * count, *(weight.shape for weight in weights)]


# Each op with the shapes of its floating inputs.
OPS = {
    "cross_entropy": entropy(),
    "cross_entropy, summed": entropy(reduction="sum"),
    "cross_entropy, by row": entropy(reduction="none"),
    "cross_entropy, weighted": entropy(weight=WEIGHTS),
    "cross_entropy, smoothed": entropy(label_smoothing=0.1),
    "cross_entropy, ignoring a class": (
        lambda logits: F.cross_entropy(logits, TARGETS.clamp(0), ignore_index=5),
        [(12, CLASSES)],
    ),
    "cross_entropy of sequences": (
        lambda logits: F.cross_entropy(logits.mT, TARGETS.view(4, 3).T, reduction="none"),
        [(3, 4, CLASSES)],
    ),
    "cross_entropy after float()": (
        lambda logits: F.cross_entropy(logits.float()[:, 1:], TARGETS.clamp(max=65)),
        [(12, CLASSES)],
    ),
    "layer_norm": (lambda x, w, b: F.layer_norm(x.T, [37], w, b), [(37, 101), (37,), (37,)]),
    "layer_norm, far from zero": (lambda x, w: F.layer_norm(x, [3, 7], w), [(5, 3, 7), (3, 7)]),
    "rms_norm": (lambda x, w: F.rms_norm(x[:, ::2], [37], w), [(101, 74), (37,)]),
    "batch_norm": batch_norm((3, 5, 7, 9)),
    "batch_norm, far from zero": batch_norm((2, 3, 1100), affine=False),
    "batch_norm, in evaluation": batch_norm((1, 4, 2, 3, 5), trains=False),
    "gelu": (lambda x: F.gelu(x.T), [(131, 127)]),
    "gelu by tanh": (lambda x: F.gelu(x, approximate="tanh"), [(131, 127)]),
    "silu": (F.silu, [(131, 127)]),
    "linear": (lambda x, w, b: F.linear(x.mT, w.T, b), [(3, 33, 7), (33, 19), (19,)]),
    "linear of one row": (F.linear, [(1, 301), (203, 301)]),
    "conv 3x3": conv((3, 13, 29, 31), (19, 13, 3, 3), padding=1),
    "conv 3x3, unevenly padded": conv((2, 35, 6, 3), (12, 35, 3, 3), padding=(0, 2)),
    "conv 3x3 of one pixel": conv((5, 16, 1, 1), (33, 16, 3, 3), padding=(2, 1)),
    "conv 3x3, channels last": conv((2, 20, 5, 8), (17, 20, 3, 3), last=True),
    "conv 1x1": conv((3, 13, 5, 7), (19, 13, 1, 1)),
    "conv 1x1 of one pixel": conv((3, 13, 1, 1), (19, 13, 1, 1)),
    "conv 1x1, channels last": conv((3, 13, 5, 7), (19, 13, 1, 1), last=True),
    "conv depthwise": conv((2, 19, 13, 14), (19, 1, 3, 3), stride=2, padding=1, groups=19),
    "conv depthwise, mostly padding": conv(
        (2, 9, 2, 3), (9, 1, 5, 4), stride=(1, 3), padding=(5, 4), dilation=(2, 3), groups=9
    ),
    "conv depthwise, channels last": conv((2, 35, 9, 8), (35, 1, 7, 2), last=True, groups=35),
    "attention, causal": (lambda *a: sdpa(*a, is_causal=True), [(2, 2, 150, 13)] * 3),
    "attention, causal with more keys": (
        lambda *a: sdpa(*a, is_causal=True),
        [(1, 2, 70, 8), (1, 2, 99, 8), (1, 2, 99, 8)],
    ),
    "attention, padded": (
        lambda *a: sdpa(*(t.transpose(1, 2) for t in a), PADDING),
        [(2, 150, 3, 16)] * 3,
    ),
    "attention, biased": (
        lambda *a: sdpa(*a, BIAS, scale=0.5),
        [(1, 2, 141, 8), (1, 2, 150, 8), (1, 2, 150, 8)],
    ),
    "attention, with a learnt bias": (sdpa, [*[(2, 3, 141, 8)] * 3, (3, 1, 141)]),
    "attention, grouped, of one query": (
        lambda *a: sdpa(*a, enable_gqa=True),
        [(2, 6, 1, 16), (2, 2, 45, 16), (2, 2, 45, 16)],
    ),
    "lstm": recurrent(nn.LSTM, batch_first=True),
    "lstm, packed, both ways": recurrent(nn.LSTM, [4, 2, 1], bidirectional=True, dropout=0.3),
    "gru": recurrent(nn.GRU, bias=False, bidirectional=True, batch_first=True),
    "gru, packed, both ways": recurrent(nn.GRU, [4, 4, 1], bidirectional=True, dropout=0.3),
}


def inputs_for(name, dtype):
    shift = 100 if "far from zero" in name else 0
    first, *rest = map(torch.randn, OPS[name][1])
    return [x.to(dtype).requires_grad_() for x in (first + shift, *rest)]


@contextlib.contextmanager
def plain_formulas():
    """PyTorch's faster kernels have no second derivative."""
    with (
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
    ):
        yield


def first_order(result, inputs):
    return torch.autograd.grad(result, inputs, torch.randn(result.shape).bfloat16().to(result))


def second_order(result, inputs):
    """The Hessian of the result's square, times a random vector."""
    slopes = torch.autograd.grad(result, inputs, result / 64, create_graph=True)
    vectors = [torch.randn(slope.shape).bfloat16().to(slope) for slope in slopes]
    return torch.autograd.grad(slopes, inputs, vectors)


def batched(result, inputs):
    seeds = torch.randn(2, *result.shape).bfloat16().to(result)
    return torch.autograd.grad(result, inputs, seeds, is_grads_batched=True)


def errors(name, dtype, differentiate):
    """Of the result and then of each gradient, in roundings."""
    inputs = inputs_for(name, dtype)
    wide = [x.detach().float().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    with mezzo.autocast(dtype):
        result = OPS[name][0](*inputs)
    actual = [result, *differentiate(result, inputs)]
    torch.manual_seed(1)
    with plain_formulas():
        result = OPS[name][0](*wide)
    expected = [result, *differentiate(result, wide)]
    assert [t.shape for t in actual] == [t.shape for t in expected]
    rounding = torch.finfo(dtype).eps / 2
    return [relative_error(a, b) / rounding for a, b in zip(actual, expected, strict=True)]


@pytest.mark.parametrize("name", OPS)
def test_results_and_gradients_are_fp32s_within_rounding(name, dtype):
    # A recurrence saves four sums in fp16, whose roundings bf16's hides.
    roundings = 4 if name.startswith(("lstm", "gru")) and dtype == torch.float16 else 1
    assert max(errors(name, dtype, first_order)) < roundings


@pytest.mark.parametrize("name", OPS)
def test_double_backward(name, dtype):
    assert max(errors(name, dtype, second_order)) < 8


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", [name for name in OPS if "packed" not in name])
def test_batched_gradients(name):
    assert max(errors(name, torch.bfloat16, batched)) < 1


@pytest.mark.parametrize("name", OPS)
def test_each_runs_on_its_kernel_and_saves_no_fp32_copy(name, dtype):
    inputs = inputs_for(name, dtype)
    with mezzo.autocast(dtype), saved_tensors() as saved, profile(acc_events=True) as events:
        first_order(OPS[name][0](*inputs), inputs)
    stock = ("softmax", "native_layer_norm", "rsqrt", "mm", "mkldnn", "_conv", "sigmoid")
    stock += ("native_batch_norm", "gelu_backward", "silu_backward")
    ran = {event.name for event in events.events() if event.name.startswith("aten::")}
    assert "aten::empty" in ran
    assert [op for op in ran if any(word in op for word in stock)] == []
    large = [t for t in saved if t.dtype == torch.float32 and t.numel() > 2 * len(TARGETS)]
    assert [t.shape for t in large] == ([BIAS.shape] if "biased" in name else [])


@pytest.mark.parametrize("name", OPS)
def test_inference_gives_the_same_result_on_any_number_of_threads(name):
    inputs, threads = inputs_for(name, torch.bfloat16), torch.get_num_threads()
    results = []
    for mode, count in [(torch.inference_mode, 3), (torch.enable_grad, threads)]:
        torch.set_num_threads(count)
        torch.manual_seed(1)
        with mezzo.autocast("bf16"), mode():
            results.append(OPS[name][0](*inputs))
    assert_identical(*results)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", OPS)
def test_a_value_that_is_not_finite_spoils_what_it_spoils_in_fp32(name, value, dtype):
    inputs = [x.detach() for x in inputs_for(name, dtype)]
    inputs[0].view(-1)[-2] = value
    torch.manual_seed(1)
    with mezzo.autocast(dtype):
        actual = OPS[name][0](*inputs)
    torch.manual_seed(1)
    with plain_formulas():
        expected = OPS[name][0](*(x.float() for x in inputs))
    assert_identical(actual.isfinite(), expected.isfinite())


@pytest.mark.parametrize("name", OPS)
def test_an_overflow_in_the_gradient_is_passed_on_for_the_scaler_to_see(name):
    inputs = inputs_for(name, torch.float16)
    with mezzo.autocast("fp16"):
        result = OPS[name][0](*inputs)
    gradients = torch.autograd.grad(result, inputs, torch.full_like(result, torch.inf))
    assert not gradients[0].isfinite().all()


@pytest.mark.parametrize(
    "op",
    [
        lambda x: F.cross_entropy(x, TARGETS[:0], reduction="sum"),
        lambda x: F.layer_norm(x, [CLASSES]),
        lambda x: F.rms_norm(x, [CLASSES]),
        lambda x: F.linear(x, x.new_ones(3, CLASSES), x.new_ones(3)),
        lambda x: F.dropout(x),
        lambda x: sdpa(*[x.view(0, 1, 2, CLASSES)] * 3),
    ],
)
def test_empty_tensors(op, dtype):
    x = torch.ones(0, CLASSES, dtype=dtype, requires_grad=True)
    with mezzo.autocast(dtype):
        result = op(x)
    result.sum().backward()
    assert_identical(result.float(), op(x.float()))
    assert x.grad.shape == x.shape


def test_cross_entropy_is_exact_to_fp32_also_for_huge_and_masked_logits(dtype):
    logits = (torch.randn(12, 50_001) * 10 + 1000).to(dtype)
    logits[:, 100:200] = -torch.inf
    with mezzo.autocast(dtype):
        actual = F.cross_entropy(logits, TARGETS, reduction="none")
    expected = F.cross_entropy(logits.double(), TARGETS, reduction="none")
    torch.testing.assert_close(actual, expected.float(), rtol=1e-6, atol=1e-6)


def test_cross_entropy_does_not_round_fp32_logits(dtype):
    logits = torch.randn(12, CLASSES, requires_grad=True)
    with mezzo.autocast(dtype):
        actual = F.cross_entropy(logits * 3, TARGETS)
    expected = F.cross_entropy(logits * 3, TARGETS)
    torch.testing.assert_close(
        *([loss, *torch.autograd.grad(loss, logits)] for loss in (actual, expected))
    )


def test_a_target_that_is_no_class_gets_pytorchs_own_error():
    with mezzo.autocast("bf16"), pytest.raises(IndexError, match="Target 67 is out of bounds"):
        F.cross_entropy(torch.ones(1, CLASSES), torch.tensor([CLASSES]))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_keeps_the_statistics_that_pytorch_does(momentum, dtype):
    actual, expected = (nn.BatchNorm2d(5, momentum=momentum) for _ in range(2))
    for x in (torch.randn(3, 2, 5, 4, 6) * 3 + 50).to(dtype):
        with mezzo.autocast(dtype):
            actual(x)
        expected(x.float())
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


@pytest.mark.parametrize("name", ["gelu", "gelu by tanh", "silu"])
def test_activations_are_right_at_every_number_of_the_type(name, dtype):
    x = (
        torch.arange(-(2**15), 2**15)
        .short()
        .view(dtype)
        .nan_to_num()
        .clamp(-6e4, 6e4)
        .view(256, 256)
    )
    results = []
    for region, inputs in [(mezzo.autocast(dtype), x), (contextlib.nullcontext(), x.double())]:
        with region:
            y = OPS[name][0](inputs.requires_grad_())
        results.append([y.double(), torch.autograd.grad(y.sum(), inputs)[0].double()])
    torch.testing.assert_close(*results, rtol=torch.finfo(dtype).eps / 2, atol=2e-6)


@pytest.mark.parametrize("uses_head", [True, False])
def test_a_tied_embedding_gets_one_dense_gradient(uses_head, dtype):
    def gradient(table):
        tokens, seen = torch.tensor([[3, 0, 3], [9, 1, 3]]), []
        table.register_hook(lambda grad: seen.append(grad.layout))
        rows = F.embedding(tokens, table, padding_idx=1)
        logits = F.linear(rows, table)
        (logits if uses_head else rows).float().square().sum().backward()
        assert seen == [torch.strided]
        return table.grad

    table = torch.randint(-1, 2, (10, 4)).float()
    with mezzo.autocast(dtype), profile(acc_events=True) as events:
        actual = gradient(table.to(dtype).requires_grad_())
    assert_identical(actual.float(), gradient(table.requires_grad_()))
    assert ("aten::index_copy_" in {event.name for event in events.events()}) != uses_head


def test_a_query_that_sees_no_key_gives_zeros(dtype):
    inputs = [torch.randn(1, 1, 2, 8, dtype=dtype, requires_grad=True) for _ in range(3)]
    with mezzo.autocast(dtype):
        result = sdpa(*inputs, torch.tensor([[False, False], [True, False]]))
    assert_identical(result[0, 0], torch.stack([torch.zeros(8, dtype=dtype), inputs[2][0, 0, 0]]))
    assert all(g.isfinite().all() for g in torch.autograd.grad(result.sum(), inputs))


def test_products_that_read_one_activation_save_it_once_as_in_fp32(dtype):
    def run(region, weight_type):
        torch.manual_seed(0)
        x = torch.randn(5, 16, requires_grad=True) * 2
        weights = torch.randn(4, 7, 16).to(weight_type).requires_grad_()
        with region, saved_tensors() as saved:
            results = [F.linear(x, weight) for weight in weights[:3]]
            x.data += 1
            results = torch.stack([*results, F.linear(x, weights[3])])
        assert len({t.data_ptr() for t in saved if t.shape == x.shape}) == 1
        return results, *torch.autograd.grad(results.sum(), weights)

    actual = run(mezzo.autocast(dtype), dtype)
    expected = run(contextlib.nullcontext(), torch.float32)
    assert all(relative_error(a, b) < 0.01 for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("name", OPS)
def test_a_hook_may_hand_saved_tensors_back_in_another_type(name):
    def gradients(unpack):
        torch.manual_seed(1)
        inputs = inputs_for(name, torch.bfloat16)
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack)
        with mezzo.autocast("bf16"), hooks:
            result = OPS[name][0](*inputs)
        return first_order(result, inputs)

    wider = {torch.bfloat16: torch.float32, torch.float16: torch.float32}
    assert_identical(gradients(lambda t: t.to(wider.get(t.dtype, t.dtype))), gradients(lambda t: t))


def masks_logits(x):
    logits = x.flatten(0, 2) * 1
    loss = F.cross_entropy(logits, torch.arange(len(logits)) % 32)
    logits.detach()[:, 0] = -1e4
    return loss


def reuses_mask(x, dropout=0.0, kind=torch.bool):
    mask = torch.ones(64, 64, dtype=kind).tril()
    result = sdpa(x, x, x, mask, dropout)
    mask.zero_()
    return result


def adds_in_place(x):
    mixed = (x * 1).mT
    mixed += F.linear(mixed, x[0, 0, :, :1].expand(64, 64) / 8)
    return mixed


@pytest.mark.parametrize(
    "program", [masks_logits, reuses_mask, lambda x: reuses_mask(x, 1e-9, x.dtype), adds_in_place]
)
def test_what_pytorch_does_not_save_may_be_written_to(program):
    x = torch.randn(2, 3, 64, 32).bfloat16().requires_grad_()
    with mezzo.autocast("bf16"):
        result = program(x)
    actual, expected = (torch.autograd.grad(y.sum(), x)[0] for y in (result, program(x.float())))
    assert relative_error(actual, expected) < 2 * torch.finfo(x.dtype).eps


@pytest.mark.parametrize(
    "op",
    [
        lambda x: sdpa(x, x, x),
        lambda x: sdpa(x, x, x, dropout_p=0.5),
        lambda x: sdpa(x, x, x, torch.ones(4, 64, 64, dtype=torch.bool)),
        lambda x: F.dropout(x),
        lambda x: F.layer_norm(x, [32]),
        lambda x: F.rms_norm(x, [32]),
        lambda x: F.linear(x, x[0, 0], x[0, 0, :, 0]),
    ],
)
def test_results_have_pytorchs_layout(op):
    x = torch.randn(4, 64, 3, 4, 32)[:, :, 0].transpose(1, 2)
    narrow = torch.empty_strided(x.shape, x.stride(), dtype=torch.bfloat16).copy_(x)
    with mezzo.autocast("bf16"):
        actual = op(narrow)
    assert actual.stride() == op(x).stride()


def test_a_recurrence_has_finite_gradients_for_sums_beyond_fp16s_range():
    gru, x = nn.GRU(4, 8), torch.randn(3, 2, 4, requires_grad=True)
    with mezzo.autocast("bf16"):
        result, _ = gru(x, torch.full((1, 2, 8), 1e6))
    assert torch.autograd.grad(result.sum(), x)[0].isfinite().all()


def test_an_einsum_that_only_reorders_does_not_hand_out_a_saved_cast():
    x, weight = torch.ones(2, 3), torch.ones(4, 3, requires_grad=True)
    with mezzo.autocast("bf16"):
        result = F.linear(x, weight)
        torch.einsum("ji", x).zero_()
    assert_identical(torch.autograd.grad(result.sum(), weight)[0], torch.full((4, 3), 2.0))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "window", [(2,), (3, 2, 1), (3, 1, 1), ((2, 3), (3, 4), (1, 0)), (9, 5, 4)], ids=str
)
def test_max_pool_picks_and_credits_the_elements_that_pytorch_does(window, create_graph, dtype):
    x = torch.randint(-3, 4, (2, 3, 17, 40)).float()
    x[0, 0, :9], x[1, 2, 5, 6] = -torch.inf, torch.nan
    results = []
    for region, inputs in [
        (contextlib.nullcontext(), x.clone()),
        (mezzo.autocast(dtype), x.to(dtype)),
    ]:
        with region, profile(acc_events=True) as events:
            y = F.max_pool2d(inputs.requires_grad_(), *window)
        (slopes,) = torch.autograd.grad(y, inputs, torch.ones_like(y), create_graph=create_graph)
        results.append((y.float(), slopes.float()))
    assert "mezzo::max_pool" in {event.name for event in events.events()}
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
