"""What stays in fp32 without any data. Each graph is also one that 16 bits would get wrong."""

import numpy as np
import pytest

import mezzo
from graphs import (
    BF16,
    FLOAT,
    FP16,
    W,
    X,
    convert,
    error,
    op_types,
    parse,
    run_exactly,
    session,
    true_error,
    types,
    with_weights,
)


def between_products(body, weights="", opset=18):
    """`body` turns m into h, where a cut that counted only casts would choose 16 bits."""
    return parse(
        f"m = MatMul(x, w) {body} y = MatMul(h, w)",
        f"{W}, {weights}" if weights else W,
        opset=opset,
    )


LOWEST = "float lowest = {-3.4028234e38}, float[2,2] masked = {1, 1, 0, 1}"
LAST = "int64[1] last = {-1}"


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("b = Mul(masked, lowest) s = Add(m, b) h = Softmax(s)", LOWEST),
        ("c = Cast <to = 9> (masked) s = Where(c, lowest, m) h = Softmax(s)", LOWEST),
        (
            "shape = Shape(m) b = ConstantOfShape <value = float[1] {-1e9}> (shape) "
            "t = Trilu(b) s = Add(m, t) h = Softmax(s)",
            "",
        ),
        (
            "c = Cast <to = 1> (big) b = Mul(masked, c) s = Sub(m, b) h = Softmax(s)",
            f"{LOWEST}, double big = {{1e9}}",
        ),
        ("a = Mul(m, k) b = Mul(a, k) c = Div(b, k) h = Div(c, k)", "float k = {1000}"),
        ("a = Mul(m, k) b = Mul(a, k) c = Div(b, k) h = Div(c, k)", "float k = {0.0001}"),
        ("z = Sub(m, m) g = Max(z, e) q = Div(z, g) h = Add(q, m)", "float e = {1e-12}"),
        ("z = Sub(m, m) g = Clip(z, e) q = Div(z, g) h = Add(q, m)", "float e = {1e-12}"),
        (
            "z = Sub(m, m) g = Add(z, e) r = Sqrt(g) i = Div(one, r) q = Mul(z, i) h = Add(q, m)",
            "float e = {1e-12}, float one = {1}",
        ),
        (
            "a = Mul(m, k) s = Mul(a, a) n = ReduceSum(s, last) r = Sqrt(n) "
            "shape = Shape(m) e = Expand(r, shape) h = Div(a, e)",
            f"float k = {{250}}, {LAST}",
        ),
        ("b = Mul(masked, k) s = Add(m, b) h = Softmax(s)", f"{LOWEST}, float k = {{-10000}}"),
        ("s = Add(m, b) h = Softmax(s)", "float[2] b = {4000, 4001}"),
        (
            "z = Sub(m, m) g = Add(z, e) r = ReduceMax(g) q = Div(z, r) h = Add(q, m)",
            "float e = {1e-12}",
        ),
        (
            "z = Sub(m, m) g = Add(z, e) s = Mul(g, g) q = Div(z, s) h = Add(q, m)",
            "float e = {1e-4}",
        ),
        ("a = Mul(m, k) p = Mul(a, a) q = Mul(m, m) s = Add(p, q) h = Sqrt(s)", "float k = {250}"),
        (
            'a = Mul(m, k) s = Einsum <equation = "ij,ij->j"> (a, a) r = Sqrt(s) h = Div(a, r)',
            "float k = {250}",
        ),
    ],
    ids=[
        "mask by product",
        "mask by selection",
        "mask that is created",
        "mask from a double",
        "large factors",
        "small factors",
        "epsilon by Max",
        "epsilon by Clip",
        "reciprocal square root",
        "L2 normalisation",
        "mask that fits",
        "position bias",
        "epsilon through a maximum",
        "epsilon that is squared",
        "hypotenuse",
        "norm by Einsum",
    ],
)
def test_the_idiom_survives_fp16(body, weights):
    original = between_products(body, weights)
    converted = convert(original)
    assert op_types(converted, "MatMul") == [FP16, FP16]
    assert true_error(original, converted) < 0.002


def test_a_mask_of_the_lowest_float_does_not_fit_bf16_either():
    original = between_products("b = Mul(masked, lowest) s = Add(m, b) h = Softmax(s)", LOWEST)
    converted = convert(original, "bf16")
    assert op_types(converted, "MatMul") == [BF16, BF16]
    assert true_error(original, converted) < 0.01


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("h = Add(m, b)", "float[2] b = {1e-9, -2e-9}"),
        ("h = Mul(m, b)", "float[2] b = {1e-9, 30000}"),
        (
            "c = Less(m, b) s = Where(c, never, m) h = Relu(s)",
            "float b = {0}, float never = {-inf}",
        ),
    ],
    ids=["tiny bias", "one tiny weight", "infinity"],
)
def test_a_harmless_constant_holds_nothing(body, weights):
    converted = convert(between_products(body, weights))
    assert len(op_types(converted, "Cast")) == 2


def test_a_bound_that_does_not_fit_holds_only_its_own_node():
    converted = convert(between_products("h = Min(m, big)", "float big = {3e38}"))
    assert op_types(converted, "Min") == [FLOAT]
    assert op_types(converted, "MatMul") == [FP16, FP16]


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "angles",
    [
        "c = Unsqueeze(p, one) r = Unsqueeze(f, zero) a = MatMul(c, r)",
        'a = Einsum <equation = "i,j->ij"> (p, f)',
        "c = Unsqueeze(p, one) a = Mul(c, f)",
    ],
)
@pytest.mark.parametrize("source", ["int64", "float"])
def test_rotary_positions_stay_distinct(dtype, angles, source):
    original = parse(
        f"p = Cast <to = 1> (t) {angles} s = Sin(a) y = MatMul(s, w)",
        f"{W}, float[2] f = {{1, 0.37}}, int64[1] one = {{1}}, int64[1] zero = {{0}}",
        f"({source}[n] t) => (float[n,2] y)",
    )
    converted = convert(original, dtype)
    assert op_types(converted, "MatMul")[-1] != FLOAT
    feed = {"t": np.arange(8192).astype(np.float32 if source == "float" else np.int64)}
    assert true_error(original, converted, feed) < 0.01


def test_arithmetic_that_becomes_an_index_is_exact():
    original = parse(
        """
        m = MatMul(x, w)
        scaled = Mul(where, factor)
        index = Cast <to = 7> (scaled)
        picked = Gather(table, index)
        h = Add(m, scaled)
        y = MatMul(h, w)
        """,
        f"{W}, float factor = {{3}}",
        "(float[2,2] x, float[2] where) => (float[2,2] y, int64[2] picked)",
    )
    policy = mezzo.Policy(low=["arithmetic"])
    converted = convert(with_weights(original, table=np.arange(9000)), policy=policy)
    _, picked = run_exactly(converted, {"x": X, "where": np.float32([2049, 2997])})
    assert picked.tolist() == [6147, 8991]


def test_a_sum_over_the_trips_of_a_loop_keeps_growing():
    original = parse(
        """
        start = MatMul(x, w)
        total = Loop (trips, go, start) <body = step (int64 i, bool c, float[2,2] sum)
            => (bool again, float[2,2] next) {
          again = Identity(c)
          m = MatMul(x, w)
          next = Add(sum, m)
        }>
        y = MatMul(total, w)
        """,
        f"{W}, int64 trips = {{600}}, bool go = {{1}}",
    )
    converted = convert(original, "bf16")
    assert op_types(converted, "MatMul") == [BF16] * 3
    assert true_error(original, converted) < 0.01


def test_a_mask_is_followed_out_of_a_branch():
    original = between_products(
        """
        b = If (go) <then_branch = a () => (float[2,2] t) { t = Mul(masked, lowest) },
                     else_branch = b () => (float[2,2] e) { e = Identity(masked) }>
        s = Add(m, b)
        h = Softmax(s)
        """,
        f"{LOWEST}, bool go = {{1}}",
    )
    assert true_error(original, convert(original)) < 0.002


def test_a_rule_that_names_a_node_overrules_a_guess_but_clamps_nothing():
    original = between_products(
        "a = Mul(m, k) b = Mul(a, k) c = Mul(b, big) h = Tanh(c)",
        "float k = {1000}, float big = {1e6}",
    )
    policy = mezzo.Policy(rules=[{"scope": ["b", "c"], "class": "low"}])
    kinds = types(convert(original, policy=policy))
    assert (kinds["b"], kinds["c"], kinds["big"]) == (FP16, FLOAT, FLOAT)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_spelled_out_norm_keeps_a_large_mean(dtype):
    original = parse(
        """
        mean = ReduceMean(x, last)
        centred = Sub(x, mean)
        a = MatMul(centred, w)
        b = MatMul(x, w)
        """,
        f"{W}, {LAST}",
        "(float[2,2] x) => (float[2,2] a, float[2,2] b)",
    )
    feed = {"x": X + 3000}
    expected = session(original).run(None, feed)[0]
    assert error(expected, run_exactly(convert(original, dtype), feed)[0]) < 0.01


def test_coordinates_times_frequencies_stay_in_fp32():
    model = parse("a = MatMul(x, f) s = Sin(a) y = MatMul(s, out)", "")
    random = np.random.default_rng(0)
    with_weights(model, f=random.normal(0, 300, (2, 16)).astype("f"), out=np.ones((16, 2), "f"))
    converted = convert(model)
    assert op_types(converted, "MatMul") == [FLOAT, FP16]
    assert true_error(model, converted) < 0.002


def test_a_factor_in_an_attribute_counts():
    original = parse("m = Gemm <alpha = 1e6> (x, w) y = Relu(m)")
    assert true_error(original, convert(original)) < 0.002
