"""The layers of convolutional and recurrent networks, on seeded random shapes and attributes."""

import numpy as np
import pytest

from sketch import ROUNDING, SEEDS, Sketch, check, windows


def images(s, shape):
    """As an input lies, or with the channels last, as a convolution leaves them."""
    x = s.numbers(shape)
    if s.choice(False, True):
        return x
    return s.node(
        "Conv", x, s.tensor(np.ones([shape[1], *[1] * (len(shape) - 1)], "f")), group=shape[1]
    )


@pytest.mark.parametrize("seed", range(40))
def test_depthwise_conv(seed):
    s = Sketch(seed)
    kernel, (channels,) = s.choice(3, 5, 7), s.sizes(1, s.choice(20, 300), least=2)
    shape = [
        *s.sizes(1, 2),
        channels,
        *s.sizes(1, 12, least=7),
        *s.sizes(1, s.choice(9, 70), least=7),
    ]
    weights = s.either([channels, 1, kernel, kernel])
    attributes = {"strides": s.sizes(2, 2), "pads": s.sizes(4, kernel // 2, least=0)}
    check(s, s.node("Conv", s.numbers(shape), weights, group=channels, **attributes), 4)


@pytest.mark.parametrize("seed", range(60))
def test_conv_transpose(seed):
    s = Sketch(seed)
    rank, groups = s.choice(1, 2, 2, 3), s.choice(1, 1, 3)
    kernel, strides = s.sizes(rank, 5), s.sizes(rank, 3)
    attributes = {"strides": strides, "group": groups}
    if s.choice(False, False, True):
        attributes["strides"] = np.minimum(strides, kernel).tolist()
        attributes["auto_pad"] = s.choice("SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        attributes["dilations"] = s.sizes(rank, 2)
        attributes["pads"] = [s.sizes(1, k, least=0)[0] for k in 2 * kernel]
        attributes["output_padding"] = [s.sizes(1, step - 1, least=0)[0] for step in strides]
    inputs, outputs = s.sizes(2, s.choice(1, 5, 40 // groups))
    operands = [
        images(s, [*s.sizes(1, 2), groups * inputs, *s.sizes(rank, 11, least=8)]),
        s.either([groups * inputs, outputs, *kernel]),
        s.either([groups * outputs]),
    ]
    check(s, s.node("ConvTranspose", *operands[: s.choice(2, 3)], **attributes), rank + 2)


@pytest.mark.parametrize("seed", range(10))
def test_a_chain_of_convolutions_with_any_windows(seed):
    s = Sketch(seed)
    channels = s.sizes(3, 40)
    image, attributes = windows(s, 2)
    x = s.numbers([2, channels[0], *[size + 8 for size in image]], low=0)
    x = s.node("Relu", s.node("Conv", x, s.numbers([channels[1], channels[0], 1, 1], True, low=0)))
    weights = s.numbers([channels[2], channels[1], *attributes["kernel_shape"]], True, low=0)
    check(s, [s.node("Conv", x, weights, **attributes), x], [4, 4])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op", ["InstanceNormalization", "GroupNormalization"])
def test_norms_of_images(op, seed):
    s = Sketch(seed)
    groups, size = s.sizes(2, 6)
    shape = [*s.sizes(1, 2), groups * size, *s.sizes(s.choice(1, 2), s.choice(6, 90), least=3)]
    attributes = {"num_groups": groups} if op == "GroupNormalization" else {}
    y = s.node(op, images(s, shape), s.either(shape[1:2]), s.either(shape[1:2]), **attributes)
    check(s, y, len(shape))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", ["L2", "Max", "Mean", "Min", "Sum", "SumSquare"])
def test_reductions(kind, seed):
    s = Sketch(seed)
    shape = s.choice(s.sizes(4, 12), [2, 40, 30, 50], [1, 3, 2, 9000])
    axes = s.random.permutation(4)[: s.sizes(1, 4)[0]]
    keeps = s.choice(0, 1)
    y = s.node(f"Reduce{kind}", images(s, shape), s.tensor(axes - s.choice(0, 4)), keepdims=keeps)
    check(s, y, 4 if keeps else 4 - len(axes))


@pytest.mark.parametrize("seed", range(10))
def test_softmax_along_any_axis_of_an_image(seed):
    s = Sketch(seed)
    check(s, s.node("Softmax", images(s, s.sizes(4, 20, least=2)), axis=seed % 4), 4)


@pytest.mark.parametrize("seed", range(45))
def test_resize(seed):
    s = Sketch(seed)
    shape = [*s.sizes(1, 2), *s.sizes(3, 20, least=2)]
    attributes = {
        "mode": ("nearest", "linear", "cubic")[seed % 3],
        "coordinate_transformation_mode": s.choice(
            "half_pixel",
            "asymmetric",
            "align_corners",
            "pytorch_half_pixel",
            "half_pixel_symmetric",
        ),
        "nearest_mode": s.choice("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
    }
    if s.choice(False, True):
        how = [s.tensor(np.float32([1, 1, s.choice(0.5, 1, 2), s.choice(0.75, 2, 3)]))]
    else:
        how = ["", s.tensor([*shape[:2], *s.sizes(2, 40)])]
    check(s, s.node("Resize", images(s, shape), "", *how, **attributes), 4)


@pytest.mark.parametrize("seed", range(32))
def test_pad(seed):
    s = Sketch(seed)
    shape, mode = s.sizes(4, 12, least=5), ("constant", "reflect", "edge", "wrap")[seed % 4]
    pads = [s.choice(0, 0, 1, 3, -1 if mode == "constant" else 2) for _ in range(8)]
    value = [s.choice("", s.tensor(np.float32(1.5)))]
    check(s, s.node("Pad", images(s, shape), s.tensor(pads), *value, mode=mode), 4, 0)


def moved(s, kind, x, shape):
    """The result of one op that moves data, and its rank."""
    axis = s.sizes(1, 3, least=0)[0]
    if kind == "Concat":
        other = images(s, [*shape[:axis], *s.sizes(1, 5), *shape[axis + 1 :]])
        return s.node(kind, x, other, x, axis=axis), 4
    if kind == "Slice":
        bounds = [s.tensor(s.sizes(2, 14, least=-14)) for _ in range(2)]
        steps = [s.choice(1, 2, -1, -3), s.choice(1, 1, -2)]
        bounds[1] = s.choice(bounds[1], s.tensor([99 * step for step in steps]))
        return s.node(kind, x, *bounds, s.tensor([axis, (axis + 1) % 4]), s.tensor(steps)), 4
    if kind == "Gather":
        indices = s.random.integers(-shape[axis], shape[axis], s.choice((), (1,), (3, 5)))
        return s.node(
            kind, x, s.tensor(indices, s.choice(False, True)), axis=axis
        ), 3 + indices.ndim
    if kind == "Tile":
        return s.node(kind, x, s.tensor(s.sizes(4, 2))), 4
    if kind == "Expand":
        return s.node(kind, s.node("Unsqueeze", x, s.tensor([2])), s.tensor([3, 1, 1])), 5
    mode = {"mode": s.choice("DCR", "CRD")} if kind == "DepthToSpace" else {}
    return s.node(kind, x, blocksize=2, **mode), 4


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "kind", ["Concat", "Slice", "Gather", "Tile", "Expand", "DepthToSpace", "SpaceToDepth"]
)
def test_moving_data_changes_no_number(kind, seed):
    s = Sketch(seed)
    shape = [*s.sizes(1, 3), *(4 * size for size in s.sizes(3, 5))]
    y, rank = moved(s, kind, s.node("Neg", images(s, shape)), shape)
    check(s, s.node("Relu", y), rank, 0)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_layers(op, gates, seed):
    s = Sketch(seed)
    (steps, batch), (width, hidden) = s.sizes(2, 7), s.sizes(2, s.choice(9, 130))
    direction = s.choice("forward", "reverse", "bidirectional")
    ways, states = 1 + (direction == "bidirectional"), 1 + (op == "LSTM")

    def weights(*shape):
        values = s.random.uniform(-1, 1, (ways, *shape)) / shape[-1] ** 0.5
        return s.tensor(values.astype("f"), s.choice(False, True, True))

    optional = [
        weights(2 * gates * hidden),
        s.tensor(np.int32(s.sizes(batch, steps)), constant=False),
        *(s.numbers([ways, batch, hidden]) for _ in range(states)),
    ]
    attributes = {"linear_before_reset": seed % 2} if op == "GRU" else {}
    outputs = s.node(
        op,
        s.numbers([steps, batch, width]),
        weights(gates * hidden, width),
        weights(gates * hidden, hidden),
        *(s.choice("", name) for name in optional),
        results=1 + states,
        hidden_size=hidden,
        direction=direction,
        **attributes,
    )
    # The emulation does not round the hidden state for each step's product.
    check(s, outputs, [4, 3, 3][: 1 + states], 2 * ROUNDING)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_filters_that_each_read_one_channel(op, seed):
    s = Sketch(seed)
    rank, (channels,), (filters,) = s.choice(1, 2), s.sizes(1, 40, least=2), s.sizes(1, 3)
    shape = [channels * filters, 1] if op == "Conv" else [channels, filters]
    kernel = s.sizes(rank, 5)
    attributes = {
        "strides": s.sizes(rank, 3),
        "dilations": s.sizes(rank, 2),
        "pads": [s.sizes(1, k, least=0)[0] for k in 2 * kernel],
    }
    x = images(s, [2, channels, *s.sizes(rank, 20, least=11)])
    y = s.node(
        op,
        x,
        s.either([*shape, *kernel]),
        s.either([channels * filters]),
        group=channels,
        **attributes,
    )
    check(s, y, rank + 2)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_pools_with_few_channels_or_large_windows(op, seed):
    s = Sketch(seed)
    kernel = s.choice([2, 2], [5, 5], [9, 3])
    x = images(s, [2, s.choice(1, 3, 20), s.choice(1, 30) if kernel == [2, 2] else 30, 50])
    pads = [0 if kernel == [2, 2] else 1] * 4
    check(s, s.node(op, x, kernel_shape=kernel, pads=pads, strides=[2, s.choice(1, 2)]), 4)


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize(
    "attributes", [{"pads": [1] * 4}, {"strides": [5, 5], "auto_pad": "SAME_UPPER"}]
)
def test_a_convolution_of_a_picture(channels, attributes):
    s = Sketch(0)
    weights = s.numbers([16, channels, 3, 3], True)
    check(s, s.node("Conv", s.numbers([2, channels, 30, 1100]), weights, **attributes), 4)


def test_a_resize_that_keeps_the_shape_and_a_concat_with_an_empty_part_change_nothing():
    s = Sketch(0)
    x = s.node(
        "Resize",
        s.node("Neg", s.numbers([1, 2, 8, 8])),
        "",
        s.tensor(np.float32([1, 1, 1.1, 1.1])),
        mode="linear",
    )
    check(s, s.node("Concat", s.numbers([0, 0, 0, 0]), x, axis=1), 4, 0)
