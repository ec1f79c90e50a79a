"""Without data, values stay in fp32 where a reader would magnify their rounding.

Each model is one that a cut by bytes alone gets wrong, which the test shows too.
"""

import numpy as np
import pytest

import mezzo
from graphs import (
    ALL_LOW,
    FP16,
    convert,
    error,
    op_types,
    parse,
    run_exactly,
    session,
    with_weights,
)
from sums import model_for, normal

F = np.float32
X, W = normal(64, 16), normal(16, 16, scale=0.25)
EYE = np.eye(16, dtype=F)
PICKS = np.array([0, 1])
STEPS = (np.random.default_rng(0).permutation(64).reshape(64, 1) / 8 + 3).astype(F)
FAR = F([60, 45, 1]) + normal(64, 3, scale=0.02)
EIGHTHS = np.round(X * 8) / 8  # Exact in 16 bits, and so is its product with EYE.
CENTRES = normal(16, 8, mean=2, scale=0.05)


def phase(step):
    body = f"r = MatMul(x, w) t = CumSum(r, axis) p = Mul(t, k) {step} s = Sin(f) y = MatMul(s, w)"
    weights = {"axis": np.array(1), "k": F(127.549), "scales": F([1, 20, 1])}
    return model_for(body, np.ones((1, 200, 16), F), w=EYE / 32, **weights)


def log_mel(gain):
    angles = 2 * np.pi * np.arange(129)[:, None] * np.arange(256) / 256
    basis = np.concatenate([np.cos(angles), np.sin(angles)]) * np.hanning(256)
    mel = np.maximum(0, 1 - abs(np.arange(129)[:, None] - np.linspace(2, 126, 16)) / 8)
    tone = np.sin(np.arange(2048) * 0.3) * 0.5 + normal(2048, scale=1e-4)
    body = """loud = Mul(x, gain) parts = Conv<strides = [128]>(loud, basis)
        re, im = Split<axis = 1, num_outputs = 2>(parts) a = Mul(re, re) b = Mul(im, im)
        power = Add(a, b) frames = Transpose<perm = [0, 2, 1]>(power) bands = MatMul(frames, mel)
        floored = Add(bands, e) features = Log(floored) y = MatMul(features, w)"""
    weights = {"basis": F(basis[:, None]), "mel": F(mel), "e": F(1e-10), "gain": F(gain)}
    return model_for(body, F(tone)[None, None], w=W, **weights)


def class_ids():
    scores = np.zeros((16, 9000), F)
    scores[np.arange(16), np.arange(16) * 500 + 301] = 1
    body = """s = MatMul(x, scores) boxes = MatMul(x, w) best = ArgMax<axis = 1>(s)
        id = Cast<to = 1>(best) rows = Concat<axis = 1>(boxes, id) some = Gather(rows, kept)
        last = Gather<axis = 1>(some, column) y = Mod<fmod = 1>(last, two)"""
    weights = {"kept": np.arange(8, 16), "column": np.array([16]), "two": F(2)}
    return model_for(body, EYE, scores=scores, w=W, **weights)


TINY = np.arange(16) < 4
VARIANCE = np.where(TINY, 1e-8, 1).astype(F)

BOTH_TYPES = {
    "a phase": lambda: phase("f = Identity(p)"),
    "a resized phase": lambda: phase('f = Resize<mode = "linear">(p, , scales)'),
    "a high frequency": lambda: model_for(
        "h = MatMul(x, w) a = Mul(h, k) s = Cos(a) y = MatMul(s, w)", EIGHTHS, w=EYE, k=F(777.7)
    ),
    "Fourier features": lambda: model_for(
        "p = Conv(x, b) s = Sin(p) y = Conv(s, w)",
        normal(1, 2, 64),
        b=normal(16, 2, 1, scale=60),
        w=normal(3, 16, 1),
    ),
    "a variance from the mean of squares": lambda: model_for(
        "m = Conv(x, k) q = Mul(x, x) e = Conv(q, k) mm = Mul(m, m) v = Sub(e, mm) y = Conv(v, k)",
        normal(1, 1, 64, mean=0.6, scale=0.03),
        k=np.full((1, 1, 7), 1 / 7, F),
    ),
    **{
        f"distances by {last}": lambda last=last, k=k: model_for(
            "h = MatMul(x, w) z = Relu(h) n = ReduceSumSquare(z, axis) p = MatMul(z, centres)"
            f" t = Mul(p, k) d = {last}(n, t) y = Add(d, norms)",
            EIGHTHS / 4 + 2,
            w=EYE,
            axis=np.array([1]),
            centres=CENTRES,
            k=F(k),
            norms=np.square(CENTRES).sum(0),
        )
        for last, k in [("Sub", 2), ("Add", -2)]
    },
    "a small angle": lambda: model_for(
        "n = LpNormalization(x) c = MatMul(n, w) y = Acos(c)",
        EIGHTHS / 32 + 1,
        w=np.full((16, 1), 0.25, F),
    ),
    "one minus a probability": lambda: model_for(
        "h = MatMul(x, w) p = Sigmoid(h) g = Min(p, top) r = Sub(one, g) z = Log(r)"
        " y = MatMul(z, w)",
        EIGHTHS * 4,
        w=EYE,
        one=F(1),
        top=F(1 - 1e-6),
    ),
    "odds": lambda: model_for(
        "h = MatMul(x, w) p = Sigmoid(h) r = Sub(one, p) z = Div(p, r) y = MatMul(z, w)",
        EIGHTHS * 2,
        w=EYE,
        one=F(1),
    ),
    "a quiet band": lambda: log_mel(1),
    "a loud band": lambda: log_mel(32768),
    "ranked scores": lambda: model_for(
        "h = MatMul(x, w) p = Sigmoid(h) v, i = TopK<axis = 0>(p, k) y = Cast<to = 1>(i)",
        STEPS,
        w=F([[1]]),
        k=np.array([10]),
    ),
    "class ids": class_ids,
    "the widths of boxes": lambda: model_for(
        "d = MatMul(x, w) a = Add(d, anchors) b = Sub(anchors, d) s = Sub(a, b) y = MatMul(s, w)",
        EIGHTHS / 4,
        w=EYE,
        anchors=np.linspace(300, 900, 64, dtype=F)[:, None],
    ),
    "neighbours in a cloud": lambda: model_for(
        "o = Gather(x, near) c = Unsqueeze(x, axis) d = Sub(o, c) y = MatMul(d, w)",
        FAR,
        near=np.random.default_rng(0).integers(64, size=(64, 8)),
        axis=np.array([1]),
        w=normal(3, 16),
    ),
    "a standardised input": lambda: model_for(
        "t = Tile(x, times) n = Sub(t, mean) y = MatMul(n, w)",
        FAR,
        times=np.array([8, 1]),
        mean=F([60, 45, 1]),
        w=normal(3, 16),
    ),
}

FP16_ONLY = {
    "a small probability": lambda: model_for(
        "h = MatMul(x, w) p = Softmax(h) s = Gather<axis = 1>(p, picks) y = Log(s)",
        EIGHTHS * 8,
        w=EYE,
        picks=PICKS,
    ),
    "faint columns": lambda: model_for(
        "h = MatMul(x, faint) g = Mul(h, gain) y = MatMul(g, w)",
        X,
        faint=W * F(np.where(TINY, 1e-7, 1)),
        gain=F(np.where(TINY, 6e4, 0.006)),
        w=W,
    ),
    "a tiny variance": lambda: model_for(
        "h = MatMul(x, faint) n = BatchNormalization<epsilon = 1e-8>(h, one, zero, zero, v)"
        " y = MatMul(n, w)",
        X,
        faint=W * np.sqrt(VARIANCE),
        one=np.ones(16, F),
        zero=np.zeros(16, F),
        v=VARIANCE,
        w=W,
    ),
}

EVERY_NODE_LOW = mezzo.Policy(rules=[{"scope": "*", "class": "low"}])


def error_in(dtype, model, feed, **options):
    converted = convert(model, dtype, **options)
    if dtype == "fp16":
        return error(session(model).run(None, feed), run_exactly(converted, feed))
    return mezzo.onnx.verify(model, converted, data=feed, metric="l2").verification.error


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "fp16") for name in BOTH_TYPES | FP16_ONLY] + [(name, "bf16") for name in BOTH_TYPES],
)
def test_what_a_reader_magnifies_is_not_rounded(name, dtype):
    model, feed = (BOTH_TYPES | FP16_ONLY)[name]()
    tolerance = 0.005 if dtype == "fp16" else 0.02
    assert error_in(dtype, model, feed) < tolerance
    assert error_in(dtype, model, feed, policy=EVERY_NODE_LOW) > tolerance


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "body",
    [
        "k = Transpose<perm = [0, 1, 3, 2]>(x) s = MatMul(q, k) z = Add(s, mask) p = Softmax(z)"
        " y = MatMul(p, x)",
        "y = Attention(q, x, x, mask)",
    ],
)
def test_a_mask_that_is_an_input_gives_no_nan(body, dtype):
    io = "(float[1,1,16,8] x, float[16,16] mask) => (float[1,1,16,8] y)"
    model = with_weights(parse(f"q = MatMul(x, w) {body}", "", io, 23), w=normal(8, 8, scale=0.1))
    allowed = np.tril(np.ones((16, 16), bool)) & (np.arange(16) > 3)
    feed = {"x": normal(1, 1, 16, 8), "mask": F(np.where(allowed, 0, np.finfo(F).min))}
    assert mezzo.onnx.verify(model, convert(model, dtype), data=feed, tolerance=0.03)


@pytest.mark.parametrize(
    "body",
    [
        "g = Sigmoid(m) h = Mul(m, g)",
        "a = Mul(m, two) s = Sin(a) h = Add(m, s)",
        "a = Add(m, x) h = Tanh(a)",
        "p = Softmax(m) h = Mul(p, two)",
    ],
)
def test_what_no_reader_magnifies_keeps_16_bits(body):
    model, _ = model_for(f"m = MatMul(x, w) {body} y = MatMul(h, w)", X, w=W, two=F(2))
    assert {node.dtype for node in mezzo.onnx.plan(model).nodes} == {"fp16"}


def test_the_class_low_overrules_the_guess():
    model, _ = BOTH_TYPES["odds"]()
    assert op_types(convert(model, policy=ALL_LOW), "Sigmoid") == [FP16]


def test_data_keeps_a_softplus_past_eleven_finite():
    model, feed = model_for("h = MatMul(x, w) z = Softplus(h) y = MatMul(z, w)", X * 8, w=W)
    assert error_in("fp16", model, feed) == np.inf
    assert error_in("fp16", model, feed, data=feed) < 0.005
