"""Conversion for WebGPU and its emulation, against the provider itself."""

import math
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest

import mezzo
from benchmarks.common.webgpu import on_webgpu
from graphs import ALL_LOW, PROGRAM, convert, error, session
from sums import GROUPED, LOW_SUMS, OTHERS, PRODUCTS, model_for, normal

SOFTMAX = {"odd softmax": lambda: model_for("y = Softmax(x)", normal(2, 30001, scale=0.02))}
SUMS = PRODUCTS | GROUPED | OTHERS | SOFTMAX


def real_error(original, converted, feed):
    return error(session(original).run(None, feed), on_webgpu(converted).run(None, feed))


def between_convs(body, x, **weights):
    eye = np.eye(x.shape[1], dtype=np.float32).reshape(x.shape[1], -1, *[1] * (x.ndim - 2))
    return model_for(f"a = Conv(x, eye) {body} y = Conv(b, eye)", x, eye=eye, **weights)


def ones(*shape):
    return np.ones(shape, np.float32)


TRAPS = {
    "a stalled product": lambda: model_for("y = MatMul(x, w)", ones(4, 8192), w=ones(8192, 4)),
    "a product too deep to split": lambda: model_for(
        "y = MatMul(x, w)", ones(4, 20000), w=ones(20000, 4)
    ),
    "a pool that overflows": lambda: between_convs(
        "b = GlobalAveragePool(a)", normal(1, 4, 112, 112, mean=15)
    ),
    "a cubic resize": lambda: between_convs(
        'b = Resize<mode = "cubic">(a, , s)', normal(1, 4, 8, 8), s=np.float32([1, 1, 2, 2])
    ),
    "a long transposed convolution": lambda: between_convs(
        "b = ConvTranspose<strides = [2]>(a, w)", normal(1, 4, 2000), w=normal(4, 4, 4)
    ),
    "a small softplus": lambda: between_convs(
        "b = Softplus(a)", normal(1, 4, 64, mean=-68, scale=2).round() / 8
    ),
    "a thresholded relu": lambda: between_convs(
        "t = ThresholdedRelu(a) b = Add(t, a)", normal(1, 4, 8).round()
    ),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_what_breaks_a_generic_model_is_foreseen_and_cured(trap):
    model, feed = TRAPS[trap]()
    generic = convert(model)
    try:
        broken = real_error(model, generic, feed) > 0.1
    except onnxruntime.capi.onnxruntime_pybind11_state.RuntimeException:
        broken = True
    assert broken
    assert not mezzo.onnx.verify(model, generic, data=feed, target="webgpu")
    converted = convert(model, target="webgpu")
    assert real_error(model, converted, feed) < 2e-3
    assert mezzo.onnx.verify(model, converted, data=feed)


@pytest.mark.parametrize("name", SUMS)
def test_the_emulated_error_of_a_sum_is_the_real_one(name):
    model, feed = SUMS[name]()
    converted = convert(model, target="webgpu", policy=LOW_SUMS)
    emulated = mezzo.onnx.verify(model, converted, data=feed, metric="l2").verification.error
    assert 0.6 < emulated / real_error(model, converted, feed) < 1.6


@pytest.mark.parametrize(
    ("op", "mean", "scale"),
    [
        *((op, 0, 0.01) for op in ("Asinh", "Atanh", "Elu<alpha = 2.0>", "Erf", "Sinh", "Tanh")),
        *((op, -6, 0.3) for op in ("Mish", "Softplus")),
        *((op, -3, 0.3) for op in ("Gelu", 'Gelu<approximate = "tanh">')),
    ],
)
def test_the_emulated_error_of_an_activation_is_the_real_one(op, mean, scale):
    model, feed = model_for(f"y = {op}(x)", normal(2048, mean=mean, scale=scale), opset=21)
    converted = convert(model, target="webgpu", policy=ALL_LOW)
    emulated = mezzo.onnx.verify(model, converted, data=feed, metric="l2").verification.error
    assert emulated > 3e-3
    assert 0.6 < emulated / real_error(model, converted, feed) < 1.6


def test_the_search_moves_a_tanh_of_small_values():
    model, feed = between_convs("b = Tanh(a)", normal(1, 4, 256, scale=0.002))
    assert real_error(model, convert(model, target="webgpu"), feed) > 0.02
    converted = convert(model, target="webgpu", data=feed, tolerance=0.01)
    assert real_error(model, converted, feed) < 2e-3


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_split_sum_is_more_accurate_on_the_provider(name):
    model, feed = PRODUCTS[name]()
    whole = real_error(model, convert(model, target="webgpu", policy=LOW_SUMS), feed)
    assert real_error(model, convert(model, target="webgpu"), feed) < 0.85 * whole


def test_a_long_product_of_quantized_weights_is_safe():
    body = "y = com.microsoft.MatMulNBits<K = 8192, N = 8, bits = 4, block_size = 32>(x, w, s)"
    weights = {"w": np.full((8, 256, 16), 0x99, np.uint8), "s": ones(8 * 256)}
    model, feed = model_for(body, ones(32, 8192) / 10, **weights)
    assert real_error(model, convert(model), feed) > 0.02
    assert real_error(model, convert(model, target="webgpu"), feed) < 1e-3


def test_a_mean_of_more_numbers_than_fp16_counts_is_safe():
    x = normal(4, 70000, mean=0.1, scale=0.1)
    model, feed = model_for("y = ReduceMean(x, axes)", x, axes=np.array([1]))
    assert real_error(model, convert(model, target="webgpu", policy=ALL_LOW), feed) < 1e-4
    unsafe = convert(model, target="webgpu", policy=LOW_SUMS)
    assert real_error(model, unsafe, feed) == 1
    assert mezzo.onnx.verify(model, unsafe, data=feed).verification.error == 1


@pytest.mark.parametrize("name", ["webgpu", "WebGpuExecutionProvider"])
def test_verify_judges_the_providers_own_results(name):
    model, feed = PRODUCTS["matmul"]()
    converted = convert(model, keep_io_types="y")
    narrow = {"x": feed["x"].astype(np.float16)}
    (y,) = on_webgpu(converted).run(None, narrow)
    differing = {"y": lambda _, actual: np.mean(actual != y)}
    report = mezzo.onnx.verify(model, converted, data=feed, provider=name, metric=differing)
    assert report.verification.error == 0
    assert "ran in ONNX Runtime's webgpu provider" in str(report)


def test_the_search_meets_its_tolerance_in_the_provider():
    square = normal(1024, 1024, scale=0.03)
    weights = {"u": square, "v": square.T.copy()[::-1], "w": normal(1024, 32)}
    body = "g = MatMul(x, u) h = MatMul(g, v) y = MatMul(h, w)"
    model, feed = model_for(body, normal(8, 1024), **weights)
    converted = convert(model, target="webgpu", data=feed, tolerance=7.2e-3, provider="webgpu")
    assert real_error(model, convert(model, target="webgpu"), feed) > 7.2e-3
    assert 1e-3 < real_error(model, converted, feed) <= 0.75 * 7.2e-3
    assert converted.ByteSize() < 0.51 * model.ByteSize()


def test_a_model_that_stops_in_the_provider_is_named():
    model, feed = TRAPS["a cubic resize"]()
    with pytest.raises(ValueError, match=r"cannot run g in its webgpu provider.*Resize"):
        mezzo.onnx.verify(model, convert(model), data=feed, provider="webgpu")


def command(*arguments, **options):
    (library,) = (PROGRAM.parents[1] / "webgpu").glob("**/capi/libonnxruntime.so*")
    line = [PROGRAM, *arguments, "--provider", "webgpu", "--onnxruntime", library]
    return subprocess.run(line, capture_output=True, text=True, **options)


@pytest.fixture
def stalling(tmp_path):
    model, feed = TRAPS["a stalled product"]()
    onnx.save(model, tmp_path / "a.onnx")
    onnx.save(convert(model), tmp_path / "b.onnx")
    np.savez(tmp_path / "x.npz", **feed)
    return [tmp_path / "a.onnx", tmp_path / "b.onnx", "--data", tmp_path / "x.npz"]


def test_bench_runs_both_models_in_the_provider(stalling):
    done = command("bench", *stalling, "--seconds", "0.1")
    assert "with webgpu" in done.stdout, done.stderr
    assert math.isclose(float(done.stdout.split()[-1]), 1 - 2048 / 8192)


def test_a_provider_without_a_device_says_what_it_needs(stalling, monkeypatch):
    monkeypatch.delenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER")
    done = command("verify", *stalling)
    assert done.returncode == 2
    assert "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1" in done.stderr
