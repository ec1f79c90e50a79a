"""A finite mask stays finite, so a row that is all padding gives no NaN. The oracle is fp32."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mezzo
from beside_fp32 import Formula, assert_as_in_fp32, compiled

pytestmark = pytest.mark.usefixtures("device")

FP32_MIN = torch.finfo(torch.float32).min


def hidden():
    """Causal, with two tokens of padding on the left. So the first two rows see nothing."""
    return ~(torch.ones(6, 6, dtype=torch.bool).tril() & (torch.arange(6) > 1))


def assigned(target, index, values):
    target[index] = values
    return target


def attention(mask_scores, dtype=torch.half):
    """In fp16 the scores are so low that its lowest number cannot be added to them."""
    offset = 18 if dtype == torch.half else 0

    def forward(net, x):
        scores = net.layer(x) @ x.mT / 4 - offset
        return (mask_scores(scores).softmax(-1) @ x)[:, 2:]

    return Formula(forward)


def blank(scores):
    return scores.new_zeros(scores.shape)


WITH_FP32_MASK = {
    "add": lambda s, m: s + m,
    "add_": lambda s, m: s.add_(m),
    "sub_": lambda s, m: s.sub_(-m),
    "add_ with alpha": lambda s, m: s.add_(-m, alpha=-1),
    "add_ of a learned bias": lambda s, m: s.add_(m + s.float() / 64),
    "where": lambda s, m: torch.where(m < 0, m, s),
    "to": lambda s, m: s + m.to(s.dtype),
    "type_as": lambda s, m: s + m.expand_as(s).type_as(s),
    "copy_": lambda s, m: s + blank(s).copy_(m),
    "slice": lambda s, m: s + assigned(blank(s), slice(None), m),
    "index_put_": lambda s, m: s + assigned(blank(s), torch.arange(2), m),
    "product": lambda s, m: s + (1 - (m == 0).to(s.dtype)) * FP32_MIN,
    "product in place": lambda s, m: s + (m < 0).to(s.dtype).mul_(FP32_MIN),
    "full": lambda s, m: s + s.new_full((6, 6), FP32_MIN) * (m < 0),
    "tensor": lambda s, m: s + (m < 0) * torch.tensor([-1e9], dtype=s.dtype),
    "product with a tensor": lambda s, m: (
        s + (m < 0).to(s.dtype) * torch.tensor(-1e9, device="cpu")
    ),
    "product with a tensor on the device": lambda s, m: (
        s + (m < 0).to(s.dtype) * torch.tensor(-1e9)
    ),
    "two masks": lambda s, m: s + ((m / 4).type_as(s) + (m / 4).type_as(s)),
    "temperature": lambda s, m: s.masked_fill(m < 0, -1e9) / 0.9,
    "temperature in place": lambda s, m: s.masked_fill_(m < 0, -1e9).div_(0.9),
}


@pytest.mark.parametrize("how", WITH_FP32_MASK)
def test_a_mask_past_the_formats_range_gives_no_nan(how, dtype):
    mask = torch.where(hidden(), FP32_MIN, 0)
    model = attention(lambda scores: WITH_FP32_MASK[how](scores, mask), dtype)
    assert_as_in_fp32(model, torch.randn(2, 6, 16), dtype=dtype)


WITH_A_NUMBER = {
    "by a mask": lambda s: assigned(s, hidden().expand_as(s), -1e9),
    "to a row": lambda s: assigned(s, (slice(None), 0), FP32_MIN),
    "an integer": lambda s: assigned(s, hidden().expand_as(s), -(10**9)) / 0.9,
    "new_tensor": lambda s: torch.where(hidden(), s.new_tensor(FP32_MIN), s),
}


@pytest.mark.parametrize("how", WITH_A_NUMBER)
def test_a_row_that_is_all_such_a_number_is_uniform(how, dtype):
    model = Formula(lambda net, x: WITH_A_NUMBER[how](net.layer(x) @ x.mT / 4).softmax(-1) @ x)
    assert_as_in_fp32(model, torch.randn(2, 6, 16), dtype=dtype)


def lowest(scores):
    return torch.finfo(scores.dtype).min


def filled(scores, where):
    return blank(scores).masked_fill(where, lowest(scores))


IN_THE_SCORES_TYPE = {
    "masked_fill": lambda s: s + filled(s, hidden()),
    "mask first": lambda s: filled(s, hidden()) + s,
    "in place": lambda s: s.add_(blank(s).masked_fill_(hidden(), lowest(s))),
    "subtracted": lambda s: s - blank(s).masked_fill(hidden(), -lowest(s)),
    "where": lambda s: s + torch.where(hidden(), lowest(s), blank(s)),
    "assigned": lambda s: s + assigned(blank(s), hidden().expand_as(s), lowest(s)),
    "product": lambda s: s + (1 - (~hidden()).expand_as(s).to(s.dtype)) * lowest(s),
    "full": lambda s: s + (torch.full_like(s, lowest(s)) * hidden()).clone(),
    "a bias afterwards": lambda s: s.masked_fill(hidden(), lowest(s)) + s,
    "merged with a bias": lambda s: s + (s / 64 + filled(s, hidden())),
    "checkpointed": lambda s: checkpoint(torch.add, s, filled(s, hidden()), use_reentrant=False),
}


@pytest.mark.parametrize("how", IN_THE_SCORES_TYPE)
def test_fp16s_lowest_number_can_be_added_to_scores(how):
    assert_as_in_fp32(attention(IN_THE_SCORES_TYPE[how]), torch.randn(2, 6, 16), dtype="fp16")


@pytest.mark.parametrize("requires_grad", [True, False])
def test_masks_from_outside_the_region_can_be_added_up(requires_grad):
    mask = torch.tensor([[-65504.0, 0]], dtype=torch.half)
    scores = torch.full((3, 2), -32.0, dtype=torch.half, requires_grad=requires_grad)
    with mezzo.autocast("fp16"):
        assert (scores + mask + mask).tolist() == [[-65504, -32]] * 3


@pytest.mark.parametrize(
    "multiply",
    [
        lambda mask, a, b: torch.baddbmm(mask, a, b),
        lambda mask, a, b: torch.baddbmm(-mask, a, b, beta=-1),
        lambda mask, a, b: torch.addmm(mask, a[0], b[0]),
        lambda mask, a, b: mask.expand(2, 6, 6).to(a.dtype, copy=True).baddbmm_(a, b),
    ],
    ids=["baddbmm", "beta", "addmm", "baddbmm_"],
)
def test_a_product_can_add_a_mask(multiply, dtype, route):
    mask = torch.where(hidden(), FP32_MIN, 0)
    model = Formula(lambda net, x: multiply(mask, net.layer(x), x.mT / 4).softmax(-1) @ x)
    assert_as_in_fp32(model, torch.randn(2, 6, 16), dtype=dtype)


LAYERS = {
    "MultiheadAttention": lambda net, x, mask: net.attention(x, x, x, attn_mask=mask)[0],
    "with padding": lambda net, x, mask: net.attention(
        x, x, x, key_padding_mask=mask[-1].expand(2, 6) / 2, attn_mask=mask / 2
    )[0],
    "TransformerEncoderLayer": lambda net, x, mask: net.encoder(x, mask),
    "sdpa": lambda net, x, mask: F.scaled_dot_product_attention(net.layer(x), x, x, mask),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("in_weights_type", [True, False])
def test_torchs_attention_layers_take_left_padding(layer, in_weights_type, dtype):
    def forward(net, x):
        mask = torch.where(hidden(), FP32_MIN, 0)
        y = LAYERS[layer](net, x, mask.to(net.dtype) if in_weights_type else mask)
        return (y + 0 * y.sum(1, keepdim=True))[:, 2:].sin()

    model = Formula(
        forward,
        attention=nn.MultiheadAttention(16, 2, batch_first=True),
        encoder=nn.TransformerEncoderLayer(16, 2, 16, 0, "gelu", batch_first=True),
    )
    assert_as_in_fp32(model, torch.randn(2, 6, 16), dtype=dtype)


@pytest.mark.parametrize(
    "mask_scores",
    [
        torch.Tensor.add_,
        lambda s, m: s + m.to(s.dtype),
        lambda s, m: m.to(s.dtype) + s,
        lambda s, m: torch.addmm(m, s, torch.eye(3)),
    ],
    ids=["add_", "to", "mask first", "addmm"],
)
def test_what_is_infinite_or_nan_in_fp32_stays_so(mask_scores, dtype):
    mask = torch.tensor([[-math.inf, math.inf, math.nan]])
    with mezzo.autocast(dtype):
        result = mask_scores(torch.ones(2, 3, dtype=dtype), mask.expand(2, 3))
    torch.testing.assert_close(result.float(), mask.expand(2, 3), equal_nan=True)


def test_an_assignment_keeps_infinity_and_is_torchs_own_outside_a_region():
    x = torch.zeros(3, dtype=torch.half)
    with mezzo.autocast("fp16"):
        x[0], x[1] = -math.inf, -1e9
    assert x.tolist() == [-math.inf, -65504, 0]
    assert assigned(x.cpu(), 2, -1e9)[2] == -math.inf


def test_an_overflow_upwards_stays_visible():
    with mezzo.autocast("fp16"):
        assert torch.tensor([1e5, -1e5]).half().tolist() == [math.inf, -65504]


@pytest.mark.only_on("cpu")
def test_a_compiled_model_keeps_its_masks_finite():
    def mask_scores(scores):
        mask = torch.where(hidden(), FP32_MIN, 0)
        return (scores + mask.to(scores.dtype)).add_(mask / FP32_MIN * -1e9)

    assert_as_in_fp32(attention(mask_scores), torch.randn(2, 6, 16), wrap=compiled, dtype="fp16")


def test_vmap_keeps_a_mask_finite():
    mask, scores = torch.tensor([-1e9, 0]), torch.ones(3, 2, dtype=torch.half)
    with mezzo.autocast("fp16"):
        assert torch.func.vmap(lambda row: row.add_(mask))(scores).tolist() == [[-65504, 1]] * 3
