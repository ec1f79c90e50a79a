"""Inside `torch.autocast(enabled=False)`, a model's code counts on fp32 weights."""

import pytest
import torch
import torch.nn.functional as F

import mezzo
from beside_fp32 import Formula, assert_as_in_fp32, compiled
from toys import through_a_file

pytestmark = pytest.mark.usefixtures("device")


def island(function):
    def forward(net, x):
        h = net.layer(x)
        with (
            torch.autocast("cpu", enabled=False),
            torch.autocast(x.device.type, enabled=False),
        ):
            assert not torch.is_autocast_enabled(x.device.type)
            return function(h.float(), net.table.weight)

    return Formula(forward)


READERS = {
    "matmul": lambda h, w: h @ w.t(),
    "linear": lambda h, w: F.linear(h, w, w[0]),
    "einsum": lambda h, w: torch.einsum("bd,kd->bk", h, F.normalize(w)),
    "conv1d": lambda h, w: F.conv1d(h[..., None], w[..., None]),
    "cdist": torch.cdist,
    "layer_norm": lambda h, w: F.layer_norm(h, [16], w[0], w[1]),
    "lerp": lambda h, w: h.lerp(w[:4], w[4]),
    "index_copy_": lambda h, w: w.new_zeros(4, 16).index_copy_(0, torch.arange(4), h),
    "attention": lambda h, w: F.scaled_dot_product_attention(h[None], w[None], w[None]),
    "no 16-bit kernel": lambda h, w: h * torch.linalg.svdvals(w),
    "banned": lambda h, w: F.binary_cross_entropy(h.sigmoid(), w[:4].detach().sigmoid()),
}


@pytest.mark.parametrize("reader", READERS)
def test_an_island_can_read_a_16_bit_weight(reader, dtype):
    assert_as_in_fp32(island(READERS[reader]), torch.randn(4, 16), dtype=dtype)


@pytest.mark.only_on("cpu")
def test_an_island_in_a_compiled_model_can_read_a_16_bit_weight():
    assert_as_in_fp32(island(READERS["matmul"]), torch.randn(4, 16), wrap=compiled)


def test_an_island_rounds_nothing(dtype):
    model = mezzo.initialize(island(lambda h, w: (h, (h / 3) @ w)), dtype=dtype)
    h, y = model(torch.randn(4, 16))
    assert y.tolist() == ((h / 3) @ through_a_file(model.table.weight).float()).tolist()


def test_integers_meet_16_bits_in_an_island_as_they_always_do(dtype):
    model = mezzo.initialize(island(lambda h, w: w + torch.arange(16)), dtype=dtype)
    expected = through_a_file(model.table.weight) + torch.arange(16)
    with torch.inference_mode():
        assert model(torch.randn(4, 16)).tolist() == expected.tolist()


def test_outside_a_model_an_island_is_plain_pytorch(device):
    x = torch.ones(2, 2)
    with mezzo.autocast("bf16"), torch.autocast(device, enabled=False):
        assert x.bfloat16().sum().dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="same dtype"):
            x @ x.bfloat16()


@pytest.mark.only_on("cpu")
def test_a_higher_order_op_runs_in_a_region():
    x = torch.ones(2, 2)
    with mezzo.autocast("bf16"):
        y = torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))
    assert y.tolist() == [[2, 2], [2, 2]]
