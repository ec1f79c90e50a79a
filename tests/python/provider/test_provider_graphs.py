"""What the provider takes of a whole graph, what it keeps between runs, and the plugin target."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import mezzo
from graphs import (
    ALL_LOW,
    PROGRAM,
    X,
    convert,
    error,
    nodes,
    parse,
    quietly,
    run_exactly,
    session,
    with_weights,
)
from mezzo.onnx import _provider

RANDOM = np.random.default_rng(0)
REGION = "a region"


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def steps_of(model, feed, folder):
    """How often a run calls each op of the CPU provider, and a region of mezzo's."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    made = mezzo.onnx.session(model, options)
    made.run(None, feed)
    events = [event.get("args", {}) for event in json.loads(Path(made.end_profiling()).read_text())]
    return Counter(
        each["op_name"] if each["provider"].startswith("CPU") else REGION
        for each in events
        if "provider" in each
    )


def bare(model):
    """As a program in another language loads the plugin: with no option but the provider."""
    _provider.add_to(onnxruntime.SessionOptions())
    options = onnxruntime.SessionOptions()
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name.startswith("Mezzo")]
    options.add_provider_for_devices(devices[:1], {})
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


IMAGES = "(float[1,4,h,w] x) => (bool[1,4,h,w] y)"


@pytest.mark.parametrize("comparison", ["Equal", "GreaterOrEqual"])
@pytest.mark.parametrize("activation", ["Sigmoid", "Softsign"], ids=["fused", "restored"])
def test_a_tensor_equals_its_own_pool_at_its_peaks(comparison, activation):
    body = f"""logits = Conv<pads=[1,1,1,1]>(x, k) heat = {activation}(logits)
        top = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(heat) y = {comparison}(heat, top)"""
    model = with_weights(parse(body, "", IMAGES, opset=22), k=normal(4, 4, 3, 3) / 5)
    feed = {"x": normal(1, 4, 32, 32)}
    peaks = session(model).run(None, feed)[0]
    for policy in (None, ALL_LOW):
        found = mezzo.onnx.session(convert(model, "bf16", policy=policy)).run(None, feed)[0]
        assert found.sum() == pytest.approx(peaks.sum(), rel=0.1)
        assert (found & peaks).sum() > 0.9 * peaks.sum()


def test_arithmetic_on_shapes_and_moving_data_split_no_region(tmp_path):
    body = """h = Conv(x, k) shape = Shape(h) rows = Gather(shape, two) double = Mul(rows, two)
        size = Unsqueeze(double, first) sizes = Concat<axis=0>(front, size, size)
        large = Resize<mode="linear">(h, , , sizes) framed = Pad<mode="reflect">(large, pads)
        both = Concat<axis=1>(framed, framed) y = Conv<group=2>(both, k)"""
    constants = """int64 two = {2}, int64[1] first = {0}, int64[2] front = {1, 4},
        int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}"""
    io = "(float[1,4,h,w] x) => (float[1,4,a,b] y)"
    model = with_weights(parse(body, constants, io), k=normal(4, 4, 3, 3))
    converted = convert(model, "bf16")
    assert steps_of(converted, {"x": normal(1, 4, 9, 9)}, tmp_path) == {REGION: 1}
    made = mezzo.onnx.session(converted)
    for feed in ({"x": normal(1, 4, size, 7)} for size in (9, 5, 9)):
        assert error(session(model).run(None, feed), made.run(None, feed)) < 0.01


def test_a_plan_holds_only_while_the_integers_that_it_read_are_the_same():
    io = "(float[4,2] x, int64[2] s, int64[2] i) => (float[a,b] y)"
    model = parse("h = MatMul(x, w) g = Gather(h, i) r = Reshape(g, s) y = Mul(r, r)", io=io)
    made = mezzo.onnx.session(convert(model, "bf16", policy=ALL_LOW))
    for shape, indices in [
        ((1, 4), (0, 1)),
        ((1, 4), (3, -2)),
        ((4, 1), (3, -2)),
        ((1, 4), (2, 2)),
    ]:
        feed = {"x": normal(4, 2), "s": np.int64(shape), "i": np.int64(indices)}
        assert error(run_exactly(model, feed), made.run(None, feed)) < 0.02
    with pytest.raises(Exception, match="index 4 lies outside an axis of 4"):
        made.run(None, feed | {"i": np.int64([0, 4])})


def chain(layers, width):
    body = " ".join(f"m{i} = MatMul(t{i}, w) t{i + 1} = Atan(m{i})" for i in range(layers))
    io = f"(float[64,{width}] t0) => (float[64,{width}] t{layers})"
    return with_weights(parse(body, "", io), w=np.eye(width, dtype="f"))


@pytest.mark.parametrize(("layers", "width", "regions"), [(20, 8, 20), (80, 8, 0), (80, 64, 80)])
def test_many_small_regions_are_left_to_the_cpu_provider(layers, width, regions, tmp_path):
    steps = steps_of(convert(chain(layers, width), "bf16"), {"t0": normal(64, width)}, tmp_path)
    assert (steps[REGION], steps["Atan"]) == (regions, layers)


GROWTH = """
import numpy as np, mezzo, sys
made = mezzo.onnx.session(sys.argv[1])
def resident_after(lengths):
    for length in lengths:
        made.run(None, {"x": np.ones((1, length, 64), "f")})
    return int(open("/proc/self/statm").read().split()[1]) * 4096
print(-resident_after([512]) + resident_after(range(1, 512)))
"""


def test_memory_does_not_grow_with_the_number_of_shapes(tmp_path):
    body = "k = Transpose<perm=[0,2,1]>(x) s = MatMul(x, k) p = Softmax(s) y = MatMul(p, x)"
    model = parse(body, "", "(float[1,n,64] x) => (float[1,n,64] y)")
    onnx.save(convert(model, "bf16"), path := tmp_path / "model.onnx")
    assert int(subprocess.check_output([sys.executable, "-c", GROWTH, path])) < 10e6


BRANCH = """y = If (yes) <then_branch = t () => (float[2,64] a) { a = MatMul(x, w) },
    else_branch = e () => (float[2,64] b) { b = Relu(x) }>"""


@pytest.mark.parametrize("body", ["y = MatMul(x, w)", BRANCH], ids=["main", "branch"])
def test_an_initializer_in_the_options_replaces_the_models_own(body):
    io = "(float[2,64] x, bool yes) => (float[2,64] y)"
    converted = convert(with_weights(parse(body, "", io), w=np.eye(64, dtype="f")), "bf16")
    doubled = (2 * np.eye(64)).astype(ml_dtypes.bfloat16).view(np.uint16)
    value = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
        doubled, onnx.TensorProto.BFLOAT16
    )
    options = onnxruntime.SessionOptions()
    options.add_initializer("w", value)
    feed = {"x": np.ones((2, 64), "f"), "yes": np.array(True)}
    assert (mezzo.onnx.session(converted, options).run(None, feed)[0] == 2).all()


@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(x, w) e = Expand(h, shape) p = Pad(e, pads) y = MatMul(p, w)",
        'h = MatMul(x, w) a = Softsign(h) y = Einsum<equation="ij,jk->ik">(a, w)',
        "h = Cast<to=16>(x) t = Transpose(h) f = Cast<to=1>(t) s = Atan(x) y = MatMul(f, s)",
        "e = Unsqueeze(x, zero) c = Conv(e, k) n = LpNormalization(c) y = Squeeze(n, zero)",
    ],
    ids=["moving data", "other ops", "a transpose that crashes a fusion", "an older opset"],
)
@pytest.mark.parametrize("policy", [None, ALL_LOW], ids=["default", "all-low"])
def test_a_file_for_the_plugin_target_loads_with_the_bare_library(body, policy):
    constants = """float[2,2] w = {0.5, 0.25, -0.25, 1}, float[2,2,1] k = {1, 2, 3, 4},
        int64[1] zero = {0}, int64[2] shape = {2, 2}, int64[4] pads = {1, 0, 1, 0}"""
    model = parse(body, constants, "(float[2,2] x) => (float[n,2] y)")
    converted = convert(model, "bf16", policy=policy, target="plugin")
    assert error(run_exactly(model, {"x": X}), bare(converted).run(None, {"x": X})) < 0.01


def test_a_report_says_what_the_plugin_runs_and_what_falls_back():
    model = parse(
        'h = MatMul(x, w) g = MatMul(h, w) a = Softsign(g) y = Einsum<equation="ij,jk->ik">(a, w)',
        opset=22,
    )
    report = quietly(mezzo.onnx.plan, model, "bf16", policy=ALL_LOW, target="plugin")
    assert report.conversion.plugin.fallbacks == ["Einsum", "Softsign"]
    assert 0.5 < report.conversion.plugin.arithmetic < 0.9
    assert [node.dtype for node in report.nodes] == ["bf16", "bf16", "fp32", "fp32"]
    assert "of the arithmetic; the CPU provider runs Einsum, Softsign" in str(report)
    assert mezzo.onnx.plan(model, "fp16").conversion.plugin is None


def test_the_plugin_target_is_for_bf16(tmp_path):
    model = parse("y = MatMul(x, w)")
    with pytest.raises(ValueError, match="plugin target computes in bf16"):
        mezzo.onnx.convert(model, "fp16", target="plugin")
    onnx.save(model, path := tmp_path / "model.onnx")
    subprocess.run(
        [PROGRAM, "convert", path, "-o", tmp_path / "out.onnx", "--target", "plugin"], check=True
    )
    casts = nodes(onnx.load(tmp_path / "out.onnx"), "Cast")
    assert casts[0].attribute[0].i == onnx.TensorProto.BFLOAT16


def test_arithmetic_in_fp32_before_a_floor_rounds_as_it_is_written():
    constants = "float[1,1] w = {1}, float a = {0.7}, float b = {10}"
    io = "(float[n,1] x, float[n,1] whole) => (float[n,1] y)"
    body = """n = Cast<to=16>(x) u = Cast<to=16>(w) p = MatMul(n, u) h = Cast<to=1>(p)
        s = Add(h, whole) t = Mul(s, a) m = Mul(t, b) y = Floor(m)"""
    whole = np.arange(4096, dtype="f")[:, None]
    (y,) = mezzo.onnx.session(parse(body, constants, io)).run(
        None, {"x": 0 * whole, "whole": whole}
    )
    assert (y == np.floor(whole * np.float32(0.7) * np.float32(10))).all()


def test_a_cast_that_only_a_branch_reads_runs_in_its_region():
    model = parse(BRANCH, "", "(float[2,64] x, bool yes) => (float[2,64] y)")
    model = with_weights(model, w=normal(64, 64))
    converted = convert(model, "bf16", policy=ALL_LOW)
    fitted = convert(model, "bf16", policy=ALL_LOW, target="plugin")
    assert [node.op_type for node in converted.graph.node] == ["Cast", "If", "Cast"]
    assert [node.op_type for node in fitted.graph.node] == ["If", "Cast"]
    assert [weight.name for weight in fitted.graph.initializer] == ["w"]


def test_the_share_of_the_arithmetic_counts_an_einsum_by_its_indices():
    body = 'q = MatMul(x, w) y = Einsum<equation="bid,bjd->bij">(q, q)'
    model = with_weights(parse(body, "", "(float[6,8,64] x) => (float[6,8,8] y)"), w=normal(64, 64))
    assert mezzo.onnx.plan(model, "bf16").conversion.plugin.arithmetic == pytest.approx(
        64 / (64 + 8)
    )
