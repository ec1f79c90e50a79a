"""Emulation, the search and restoring."""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import mezzo
from graphs import (
    ALL_LOW,
    CASES,
    FLOAT,
    FP16,
    W,
    X,
    case,
    convert,
    error,
    interface,
    nodes,
    op_types,
    parse,
    run_exactly,
    session,
    true_error,
    types,
    with_weights,
)

FEED = {"x": X}


@pytest.mark.parametrize(("dtype", "narrow"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_each_tensor_is_rounded_and_sums_are_not(dtype, narrow):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(2, 64, 64)).astype(np.float32)
    io = "(float[64,64] x) => (float[64,64] y)"
    original = with_weights(parse("m = MatMul(x, w) y = Mul(m, m)", "", io), w=w)

    def rounded(array):
        return array.astype(narrow).astype(np.float32)

    expected = error((x @ w) ** 2, rounded(rounded(rounded(x) @ rounded(w)) ** 2))
    report = mezzo.onnx.verify(original, convert(original, dtype, policy=ALL_LOW), data={"x": x})
    assert report.verification.error == pytest.approx(expected, rel=0.01)
    (y,) = (tensor for tensor in report.tensors if tensor.name == "y")
    assert y.error == pytest.approx(expected, rel=0.1)
    assert y.range.largest == pytest.approx(((x @ w) ** 2).max(), rel=1e-5)


def test_an_overflow_that_the_cpu_provider_hides_is_found():
    io = "(float[1] x) => (float[1] y)"
    original = parse("[square] s = Mul(x, x) [root] y = Sqrt(s)", "", io)
    converted = convert(original, policy=ALL_LOW, target="cpu")
    feed = {"x": np.float32([300])}
    assert session(converted).run(None, feed) == [300]
    report = mezzo.onnx.verify(original, converted, data=feed)
    assert (report.passed, report.verification.first_overflow) == (False, "square")
    assert report.verification.outputs[0].error == math.inf


def test_a_division_by_what_underflowed_is_found():
    original = parse("s = Mul(x, x) [quotient] y = Div(x, s)", "")
    report = mezzo.onnx.verify(original, convert(original, policy=ALL_LOW), data={"x": X / 1e5})
    assert report.verification.first_overflow == "quotient"


@pytest.mark.parametrize(("value", "idle"), [(1, "y/else_branch"), (-1, "y/then_branch")])
def test_synthetic_inputs_say_so_and_list_the_branches_that_never_ran(value, idle):
    original = case("if_captures")
    report = mezzo.onnx.verify(original, convert(original), values={"x": value})
    assert report.verification.synthetic
    assert report.verification.branches_not_run == [idle]
    assert "synthetic" in str(report)
    assert idle in str(report)


def test_shapes_reach_the_synthetic_inputs():
    original = parse("s = Size(x) y = Cast <to = 1> (s)", "", "(float[batch,n] x) => (float y)")
    for shapes in ({"x": (3, 7)}, {"batch": 3, "n": 7}):
        report = mezzo.onnx.verify(original, original, shapes=shapes)
        assert report.tensors[-1].range.largest == 21


def test_the_error_of_integers_is_the_share_that_differ():
    io = "(float[4,2] x) => (int64[4,1] y)"
    original = parse("y = ArgMax <axis = 1> (x)", "", io)
    x = np.float32([[1, 1.0001], [1, 2], [2, 1], [3, 1]])
    report = mezzo.onnx.verify(original, convert(original, policy=ALL_LOW), data={"x": x})
    assert report.verification.error == 0.25


def test_the_error_is_the_worst_over_samples_from_any_source(tmp_path):
    original = parse("y = Relu(x)", "")
    converted = convert(original, policy=ALL_LOW)
    feeds = [{"x": np.ones((2, 2), "f")}, {"x": np.full((2, 2), 1 + 2**-12, "f")}]
    for i, feed in enumerate(feeds):
        (tmp_path / "npz").mkdir(exist_ok=True)
        np.savez_compressed(tmp_path / "npz" / f"{i}.npz", **feed)
        (folder := tmp_path / "pb" / f"test_data_set_{i}").mkdir(parents=True)
        onnx.save_tensor(numpy_helper.from_array(feed["x"]), folder / "input_0.pb")
    for data in (feeds, iter(feeds), tmp_path / "npz", tmp_path / "pb", tmp_path / "npz" / "1.npz"):
        report = mezzo.onnx.verify(original, converted, data=data)
        assert report.verification.error == pytest.approx(2**-12, rel=1e-3)


def test_random_ops_draw_the_same_in_both_models():
    original = parse("n = RandomNormalLike(x) y = MatMul(n, w)")
    assert mezzo.onnx.verify(original, convert(original), tolerance=0.002).passed


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"X": X}, 'did you mean "x"'),
        ({}, '"x"'),
        ({"x": X[0]}, r"\[2\]"),
        ({"x": np.array([["a"] * 2] * 2)}, "string"),
    ],
)
def test_a_wrong_feed_is_named(feed, message):
    with pytest.raises(ValueError, match=message):
        mezzo.onnx.convert(case("rms_norm"), data=[feed])


def test_models_that_do_not_belong_together_are_refused():
    with pytest.raises(ValueError, match='no output "z"'):
        mezzo.onnx.verify(case("output_also_consumed"), case("rms_norm"))


def layers(count, faults):
    """A faulty layer computes its result as a small difference of two large products."""
    random = np.random.default_rng(0)
    lines, weights = ["h0 = Identity(x)"], {}
    for i in range(count):
        weights[f"w{i}"] = np.linalg.qr(random.normal(size=(16, 16)))[0].astype("f")
        if i in faults:
            weights[f"v{i}"] = random.normal(0, 100, (16, 16)).astype("f")
            weights[f"w{i}"] += weights[f"v{i}"]
            lines.append(f"[fault{i}] a{i} = MatMul(h{i}, w{i})")
            lines.append(f"[fault{i}_] b{i} = MatMul(h{i}, v{i}) m{i} = Sub(a{i}, b{i})")
        else:
            lines.append(f"m{i} = MatMul(h{i}, w{i})")
        lines.append(f"h{i + 1} = LeakyRelu <alpha = 0.9> (m{i})")
    io = f"(float[8,16] x) => (float[8,16] h{count})"
    feeds = [{"x": random.normal(size=(8, 16)).astype("f")} for _ in range(3)]
    return with_weights(parse("\n".join(lines), "", io), **weights), feeds


@pytest.mark.parametrize(
    ("count", "faults", "spare"),
    [(6, [2], 0), (60, [41], 1), (60, [7, 50], 2), (100, [3, 30, 41, 77, 95], 8)],
)
def test_the_search_moves_the_culprits_and_little_else(count, faults, spare, tmp_path):
    original, feeds = layers(count, faults)
    assert true_error(original, convert(original), feeds[0]) > 0.05
    report = mezzo.onnx.convert_file(original, tmp_path / "out.onnx", data=feeds, tolerance=0.01)
    converted = onnx.load(tmp_path / "out.onnx")
    assert all(true_error(original, converted, feed) < 0.01 for feed in feeds)
    assert op_types(converted, "MatMul").count(FLOAT) <= 2 * len(faults) + spare
    assert report.conversion.runs <= 30
    confirmed = mezzo.onnx.verify(original, converted, data=feeds)
    assert report.verification.error == confirmed.verification.error


def test_the_search_gives_up_a_part_of_an_error_that_is_spread_evenly():
    original, feeds = layers(40, [])
    whole = mezzo.onnx.plan(original, "bf16", data=feeds).verification.error
    report = mezzo.onnx.plan(original, "bf16", data=feeds, tolerance=whole / 2)
    assert report.verification.error <= whole / 2
    # Half the error is a quarter of its square.
    assert 0.2 <= report.conversion.low_arithmetic < 1


def test_the_report_finds_where_the_error_comes_from():
    original, feeds = layers(20, [13])
    report = mezzo.onnx.verify(original, convert(original), data=feeds)
    worst = max(report.tensors, key=lambda tensor: tensor.error_share)
    assert (worst.name, worst.error_share > 0.9) == ("m13", True)


def test_values_that_underflow_in_the_data_stay_in_fp32():
    original = parse("a = MatMul(x, w) b = MatMul(w, w) y = Mul(a, b)")
    feed = {"x": X * 1e-7}
    converted = convert(original, data=feed, tolerance=0.01)
    assert op_types(converted, "MatMul") == [FLOAT, FP16]
    assert true_error(original, converted, feed) < 0.01


def test_a_tolerance_that_no_plan_meets_writes_nothing(tmp_path):
    with pytest.raises(mezzo.onnx.ToleranceError, match="no plan") as raised:
        mezzo.onnx.convert_file(case("rms_norm"), tmp_path / "out.onnx", data=FEED, tolerance=1e-9)
    assert 1e-9 < raised.value.report.verification.error < 0.01
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": 0.01}, "needs data"),
        ({"data": FEED, "tolerance": -1}, "tolerance is -1"),
        ({"data": []}, "no samples"),
        ({"dtype": "fp32"}, "fp16"),
        ({"target": "gpu"}, "generic"),
        ({"keep_io_types": ["z*"]}, 'matches "z\\*"'),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        mezzo.onnx.convert(case("rms_norm"), **options)


@pytest.mark.parametrize("name", sorted(path.stem for path in CASES.glob("*.onnxtxt")))
def test_restoring_gives_back_the_original_nodes(name):
    original = case(name)
    restored = mezzo.onnx.restore(convert(original, keep_io_types=False))
    onnx.checker.check_model(restored, full_check=True)
    assert interface(restored) == interface(original)
    assert FP16 not in types(restored).values()
    if not original.functions:
        assert [(n.op_type, n.input, n.output) for n in nodes(restored)] == [
            (n.op_type, n.input, n.output) for n in nodes(original)
        ]
    assert true_error(original, restored) < 0.001


def test_anyones_mixed_model_restores():
    model = parse(
        """
        b = Cast <to = 16> (x)
        c = Constant <value = bfloat16[1] {16384}> ()
        s = Mul(b, c)
        h = CastLike(s, w)
        m = MatMul(h, w)
        y = Cast <to = 1> (m)
        z = Cast <to = 10> (x)
        i = Cast <to = 7> (m)
        """,
        "float16[2,2] w = {15360, 0, 0, 16384}",
        "(float16[2,2] x) => (float[2,2] y, float16[2,2] z, int64[2,2] i)",
    )
    restored = mezzo.onnx.restore(model)
    onnx.checker.check_model(restored, full_check=True)
    assert [cast.output[0] for cast in nodes(restored, "Cast")] == ["i"]
    y, z, _ = session(restored).run(None, FEED)
    np.testing.assert_array_equal(y, X * np.float32([2, 4]))
    np.testing.assert_array_equal(z, X)


def test_a_model_with_wrong_declarations_restores():
    broken = parse("m = MatMul(x, w) y = Relu(m)", f"{W}, float16[2,2] m")
    onnx.checker.check_model(mezzo.onnx.restore(broken), full_check=True)


def test_restoring_keeps_the_bits_that_a_bitcast_reads():
    io = "(float16[1] x) => (int16[1] y)"
    restored = mezzo.onnx.restore(parse("y = BitCast <to = 5> (x)", "", io, opset=26))
    assert run_exactly(restored, {"x": np.float32([1])}) == [0x3C00]


def test_outputs_without_numbers_are_said_to_prove_nothing():
    model = parse("y = Relu(x) z = Neg(x)", "", "(float[2,2] x) => (float[2,2] z)")
    (warning,) = mezzo.onnx.verify(model, model, data={"x": X * np.nan}).warnings
    assert "tells nothing" in warning


@pytest.mark.parametrize("keep", [None, [1]])
def test_keep_io_types_takes_a_bool_or_globs(keep):
    with pytest.raises(TypeError, match="bool or globs"):
        mezzo.onnx.convert(case("rms_norm"), np.float16, keep_io_types=keep)
