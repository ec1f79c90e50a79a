"""Convolutions of small whole numbers, whose exact sums are rounded once. The oracle is fp64."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

import mezzo
from mezzo._core import Dtype
from mezzo._extension import native
from toys import assert_identical


def assert_exact(convolve, shapes, layout=torch.contiguous_format, **options):
    """Returns whether it has run on a kernel of mezzo's own."""
    wide = [torch.randint(-2, 3, shape).double().requires_grad_() for shape in shapes]
    narrow = [each.detach().bfloat16().requires_grad_() for each in wide]
    with mezzo.autocast("bf16"), profile(acc_events=True) as events:
        actual = convolve(narrow[0].contiguous(memory_format=layout), *narrow[1:], **options)
    expected = convolve(*wide, **options)
    slopes = torch.randint_like(expected, -2, 3)
    assert_identical(
        [actual, *torch.autograd.grad(actual, narrow, slopes.bfloat16())],
        [each.bfloat16() for each in (expected, *torch.autograd.grad(expected, wide, slopes))],
    )
    return "mezzo::convolution" in {event.name for event in events.events()}


@pytest.mark.parametrize("transposed", [False, True])
def test_any_geometry_with_the_channels_first(transposed):
    convolve = F.conv_transpose2d if transposed else F.conv2d
    has_own_kernel = not native.widens(Dtype.bf16) and not torch.cpu._is_amx_tile_supported()
    for seed in range(25):
        torch.manual_seed(seed)
        taps, stride, dilation = (torch.randint(1, most, (2,)).tolist() for most in (6, 4, 3))
        options = {"stride": stride, "dilation": dilation, "padding": [seed % 3, seed % 2]}
        options |= {"output_padding": [seed % each for each in stride]} if transposed else {}
        shapes = [(3, 5, 9 + seed, 11), (5, 7, *taps) if transposed else (7, 5, *taps), (7,)]
        assert assert_exact(convolve, shapes, **options) or not has_own_kernel


@pytest.mark.parametrize(
    ("convolve", "shapes", "options"),
    [
        (F.conv2d, [(1, 66, 20, 65), (5, 66, 3, 3)], {"dilation": 2}),
        (F.conv_transpose2d, [(1, 16, 5, 65), (16, 70, 1, 4)], {"dilation": (2, 1)}),
        (F.conv2d, [(1, 66, 20, 2), (5, 66, 3, 2)], {"stride": (1, 3), "padding": 1}),
        (
            F.conv2d,
            [(1, 66, 5, 2), (33, 66, 1, 1)],
            {"stride": 3, "padding": 1, "dilation": (1, 7)},
        ),
    ],
)
def test_what_onednn_gets_wrong_with_the_channels_last(convolve, shapes, options):
    assert_exact(convolve, shapes, torch.channels_last, **options)
