"""The provider's kernels against `verify`'s emulation, on seeded random shapes and attributes."""

import numpy as np
import pytest

import mezzo
from graphs import ALL_LOW, convert, error, run_exactly
from sketch import ROUNDING, SEEDS, Sketch, check, provider_alone, windows


@pytest.mark.parametrize("seed", range(60))
def test_matmul(seed):
    s = Sketch(seed)
    rows, depth, columns = (s.sizes(1, s.choice(4, 40, 450))[0] for _ in range(3))
    batch = s.sizes(s.choice(0, 1, 2), 3)
    left = s.choice([*batch, rows, depth], [*batch, rows, depth], [rows, depth], [depth])
    right = s.choice([depth, columns], [*s.broadcastable(batch), depth, columns], [depth])
    rank = np.matmul(np.zeros(left), np.zeros(right)).ndim
    check(s, s.node("MatMul", s.numbers(left, low=-1), s.either(right, low=-1)), rank)


@pytest.mark.parametrize("seed", SEEDS)
def test_gemm(seed):
    s = Sketch(seed)
    rows, depth, columns = s.sizes(3, s.choice(6, 200))
    turns_a, turns_b = s.sizes(2, 1, least=0)
    inputs = [
        s.numbers([depth, rows] if turns_a else [rows, depth]),
        s.either([columns, depth] if turns_b else [depth, columns]),
        s.either(s.broadcastable([rows, columns])),
    ]
    factors = {"alpha": s.choice(1.0, -0.3), "beta": s.choice(1.0, 0.0, 2.5)}
    y = s.node("Gemm", *inputs[: s.choice(2, 3)], transA=turns_a, transB=turns_b, **factors)
    check(s, y, 2)


@pytest.mark.parametrize("seed", range(80))
def test_conv(seed):
    s = Sketch(seed)
    image, attributes = windows(s, s.choice(1, 2, 2, 3))
    if s.choice(False, False, False, True):
        attributes = {"kernel_shape": [1] * len(image)}
    groups = s.choice(1, 1, 3, 20)
    inputs, outputs = s.sizes(2, s.choice(1, 80 // groups))
    operands = [
        s.numbers([*s.sizes(1, 3), groups * inputs, *image]),
        s.either([groups * outputs, inputs, *attributes["kernel_shape"]]),
        s.either([groups * outputs]),
    ]
    y = s.node("Conv", *operands[: s.choice(2, 3)], group=groups, **attributes)
    check(s, y, len(image) + 2)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"])
def test_pools(op, seed):
    s = Sketch(seed)
    image, attributes = windows(s, s.choice(1, 2, 3), pads_within=True)
    if "pads" in attributes:
        attributes["ceil_mode"] = s.choice(0, 1)
    if op == "AveragePool":
        attributes["count_include_pad"] = seed % 2
        if seed % 2 and "pads" in attributes:
            # ONNX Runtime 1.24, on which the emulation runs, miscounts pads that differ.
            attributes["pads"] = [min(attributes["pads"])] * 2 * len(image)
    x = s.numbers([*s.sizes(1, 3), *s.sizes(1, 40), *image])
    check(s, s.node(op, x, **{} if "Global" in op else attributes), len(image) + 2)


@pytest.mark.parametrize("seed", SEEDS)
def test_averages_that_count_the_padding(seed):
    s = Sketch(seed)
    image, attributes = windows(s, s.choice(1, 2), pads_within=True)
    y = s.node("AveragePool", s.numbers([1, 2, *image]), count_include_pad=1, **attributes)
    original = s.model(y, len(image) + 2, 22)
    actual = provider_alone(convert(original, "bf16", policy=ALL_LOW)).run(None, s.feed)
    assert error(run_exactly(original, s.feed), actual) <= ROUNDING


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization"])
def test_softmax_and_norms(op, seed):
    s = Sketch(seed)
    shape = s.sizes(s.choice(1, 2, 3, 4), s.choice(5, 20), least=2)
    axis = s.sizes(1, len(shape) - 1, least=-len(shape))[0]
    count = {"Softmax": 0, "LogSoftmax": 0, "RMSNormalization": 1}.get(op, s.choice(1, 2))
    parameters = [s.either(shape[axis:]) for _ in range(count)]
    epsilon = {"epsilon": s.choice(1e-5, 0.5)} if parameters else {}
    check(s, s.node(op, s.numbers(shape), *parameters, axis=axis, **epsilon), len(shape))


ELEMENTWISE = {
    **dict.fromkeys(["Add", "Sub", "Mul", "PRelu"], lambda s, shape: [s.either(shape)]),
    **dict.fromkeys(["Div", "Pow"], lambda s, shape: [s.either(shape, low=0.5)]),
    "Clip": lambda s, _: [s.choice("", s.tensor(np.float32(-0.5))), s.tensor(np.float32(1))],
    "Gelu": lambda s, _: {"approximate": s.choice("none", "tanh")},
    "HardSigmoid": lambda s, _: {"alpha": s.choice(0.2, 0.7), "beta": s.choice(0.5, 0.1)},
    "LeakyRelu": lambda s, _: {"alpha": s.choice(0.01, 1.5)},
    **dict.fromkeys(["Erf", "HardSwish", "Neg", "Reciprocal"], lambda *_: []),
    **dict.fromkeys(["Relu", "Sigmoid", "Sqrt", "Tanh"], lambda *_: []),
    **dict.fromkeys(["Abs", "Ceil", "Cos", "Exp", "Floor", "Log", "Sin"], lambda *_: []),
    **dict.fromkeys(["Mish", "Softplus", "com.microsoft::Gelu"], lambda *_: []),
    **dict.fromkeys(["Max", "Min", "Sum"], lambda s, shape: [s.either(shape), s.either(shape)]),
    **dict.fromkeys(["Elu", "com.microsoft::QuickGelu"], lambda *_: {"alpha": 1.3}),
}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("op", ELEMENTWISE)
def test_elementwise_ops(op, seed):
    s = Sketch(seed)
    shape = [*s.sizes(s.choice(0, 1, 3), 6), *s.sizes(1, s.choice(5, 700))]
    x = s.numbers(shape, low=0.1 if op in ("Sqrt", "Pow", "Log") else -2)
    rest = ELEMENTWISE[op](s, s.broadcastable(shape))
    check(s, s.node(op, x, **rest) if isinstance(rest, dict) else s.node(op, x, *rest), len(shape))


@pytest.mark.parametrize("seed", range(10))
def test_where_and_is_nan(seed):
    s = Sketch(seed)
    shape = s.sizes(3, 20)
    root = s.node("Sqrt", s.numbers(shape))
    y = s.node("Where", s.node("IsNaN", root), s.either(s.broadcastable(shape)), root)
    mask = s.tensor(s.random.random(s.broadcastable(shape)) < 0.5, constant=False)
    check(s, s.node("Where", mask, y, s.either(s.broadcastable(shape))), 3)


@pytest.mark.parametrize("seed", range(10))
def test_batch_norm(seed):
    s = Sketch(seed)
    shape = s.sizes(s.choice(2, 3, 4), 12)
    parameters = [s.either(shape[1:2], low=low) for low in (-2, -2, -2, 0.1)]
    y = s.node("BatchNormalization", s.numbers(shape), *parameters, epsilon=s.choice(1e-5, 0.3))
    check(s, y, len(shape))


@pytest.mark.parametrize("seed", range(40))
def test_views_between_products(seed):
    s = Sketch(seed)
    shape = [s.choice(2, 4, 6, 12) for _ in range(4)]
    x = s.node("MatMul", s.numbers(shape, low=0), s.numbers(2 * shape[-1:], True, low=0))
    for _ in range(4):
        axis = s.sizes(1, len(shape) - 1, least=0)[0]
        kind = s.choice("Transpose", "Transpose", "Reshape", "Flatten", "Split", "Relu")
        if kind == "Transpose":
            order = s.random.permutation(len(shape)).tolist()
            x, shape = s.node(kind, x, perm=order), [shape[i] for i in order]
        elif kind == "Reshape":
            shape = s.random.permutation(shape).tolist()
            x = s.node(kind, x, s.tensor([*shape[:axis], -1, *shape[axis + 1 :]]))
        elif kind == "Flatten":
            x = s.node(kind, x, axis=axis)
            shape = [int(np.prod(shape[:axis])), int(np.prod(shape[axis:]))]
        elif kind == "Split" and shape[axis] > 1:
            shape[axis] -= 1
            x = s.node(kind, x, s.tensor([1, shape[axis]]), results=2, axis=axis)[1]
        else:
            x = s.node("Relu", x)
    if s.choice(False, True):
        y = s.node("MatMul", x, s.numbers([shape[-1], 5], True))
    else:
        y = s.node("MatMul", s.numbers([s.choice(2, 9), shape[-2]]), x)
    check(s, y, len(shape), 2 * ROUNDING)


@pytest.mark.parametrize("policy", [None, ALL_LOW], ids=["default", "all-low"])
@pytest.mark.parametrize("seed", range(15))
def test_attention(seed, policy):
    s = Sketch(seed)
    batch, heads = s.sizes(2, 3)
    queries, keys, width = s.choice(1, 3, 50, 170), *s.sizes(1, 200), s.choice(8, 40)
    q, k, v = (s.numbers([batch, size, heads, width]) for size in (queries, keys, keys))
    q, v = (s.node("Transpose", each, perm=[0, 2, 1, 3]) for each in (q, v))
    scores = s.node("MatMul", q, s.node("Transpose", k, perm=[0, 2, 3, 1]))
    mask = np.where(s.random.random((batch, 1, 1, keys)) < 0.2, -1e4, 0).astype("f")
    mask[..., 0] = 0
    scores = s.node("Mul", scores, s.tensor(np.float32(1 / width)))
    weights = s.node("Softmax", s.node("Add", scores, s.tensor(mask, constant=False)))
    y = s.node("Transpose", s.node("MatMul", weights, v), perm=[0, 2, 1, 3])
    check(s, y, 4, 2 * ROUNDING, policy=policy)


@pytest.mark.parametrize("seed", range(20))
def test_spelled_out_norms_between_products(seed):
    s = Sketch(seed)
    rows, width = s.sizes(2, 90, least=4)
    x = s.node("MatMul", s.numbers([2, rows, width]), s.numbers([width, width], True))

    def mean(of):
        return s.node("ReduceMean", of, axes=[s.choice(-1, -1, 2, 1)])

    if s.choice(False, True):
        x = s.node("Sub", x, mean(x))
    square = mean(s.node("Pow", x, s.tensor(np.float32(2))))
    root = s.node("Sqrt", s.node("Add", square, s.tensor(np.float32(s.choice(1e-6, 30)))))
    if s.choice(False, True):
        x = s.node("Div", x, root)
    else:
        x = s.node("Mul", x, s.node("Reciprocal", root))
    y = s.node("MatMul", x, s.numbers([width, 7], True))
    check(s, y, 3, 2 * ROUNDING, opset=13, policy=None)


@pytest.mark.parametrize("seed", range(10))
def test_a_residual_block_with_channels_last_inside(seed):
    s = Sketch(seed)
    (channels,), image = s.sizes(1, 70), s.sizes(2, 20, least=4)

    def conv(x, size):
        weights = s.numbers([channels, channels, size, size], True)
        return s.node("Conv", x, weights, s.numbers([channels], True), pads=[size // 2] * 4)

    x = s.node("Relu", conv(s.numbers([2, channels, *image], low=0), 3))
    x = s.node("MaxPool", x, kernel_shape=[2, 2])
    y = s.node("Add", conv(s.node("Relu", conv(x, 1)), 3), x)
    check(s, y, 4, 2 * ROUNDING, opset=17, policy=None)


@pytest.mark.parametrize(("left", "right"), [((0, 3), (3, 5)), ((9, 0), (0, 5)), ((9, 3), (3, 0))])
@pytest.mark.parametrize("constant", [False, True])
def test_empty_operands(left, right, constant):
    s = Sketch(0)
    y = s.node("Relu", s.node("MatMul", s.numbers(left), s.numbers(right, constant)))
    converted = convert(s.model(y, 2, 18), "bf16", policy=ALL_LOW)
    (actual,) = mezzo.onnx.session(converted).run(None, s.feed)
    assert error(np.zeros(left) @ np.zeros(right), actual) == 0
