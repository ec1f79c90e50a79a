"""`mezzo.onnx.session`, the provider as a plugin, and `mezzo bench`."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
    parse,
    quietly,
    run_exactly,
    session,
    with_weights,
)

PROVIDER = "MezzoExecutionProvider"
RANDOM = np.random.default_rng(0)
BATCH = RANDOM.standard_normal((300, 96), np.float32)


def mlp():
    body = "h = MatMul(x, w) b = Add(h, bias) r = Relu(b) y = MatMul(r, v)"
    shapes = {"w": (96, 512), "bias": (512,), "v": (512, 10)}
    weights = {name: RANDOM.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return with_weights(parse(body, "", "(float[n,k] x) => (float[n,10] y)"), **weights)


ORIGINAL = mlp()
CONVERTED = convert(ORIGINAL, "bf16")
EXPECTED = session(ORIGINAL).run(None, {"x": BATCH})[0]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(ORIGINAL, "a.onnx")
    onnx.save(CONVERTED, "b.onnx")
    np.savez("feed.npz", x=BATCH)


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done


def test_it_is_an_ordinary_session_from_a_model_or_a_path(tmp_path, capfd):
    path = tmp_path / "model.onnx"
    onnx.save(convert(ORIGINAL, "bf16"), path, save_as_external_data=True)
    for source in (CONVERTED, path, str(path)):
        made = mezzo.onnx.session(source)
        assert type(made) is onnxruntime.InferenceSession
        assert made.get_providers() == [PROVIDER, "CPUExecutionProvider"]
        assert 1e-4 < error(EXPECTED, made.run(None, {"x": BATCH})[0]) < 0.01
    assert capfd.readouterr() == ("", "")


def test_a_model_without_bf16_runs_as_it_is():
    made = mezzo.onnx.session(ORIGINAL)
    assert PROVIDER not in made.get_providers()
    assert error(EXPECTED, made.run(None, {"x": BATCH})[0]) < 1e-6


def test_one_region_has_all_the_nodes_and_options_serve_again(tmp_path):
    options = onnxruntime.SessionOptions()
    mezzo.onnx.session(CONVERTED, options)
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    made = mezzo.onnx.session(CONVERTED, options)
    made.run(None, {"x": BATCH})
    profile = Path(made.end_profiling()).read_text()
    assert re.findall(r'"provider" *: *"(\w+)"', profile) == [PROVIDER]


def test_threads_run_any_shapes_at_once():
    made = mezzo.onnx.session(CONVERTED)
    with ThreadPoolExecutor(4) as pool:
        sizes = [*range(301), *range(300, 0, -1)]
        results = pool.map(lambda n: made.run(None, {"x": BATCH[:n]})[0], sizes)
    for size, result in zip(sizes, results, strict=True):
        assert error(EXPECTED[:size], result) < 0.01


def test_a_wrong_shape_is_an_error_that_names_the_node():
    made = mezzo.onnx.session(CONVERTED)
    message = r"Gemm|MatMul.*\[3, 95\] and \[96, 512\] cannot be multiplied; check the shapes"
    with pytest.raises(Exception, match=message):
        made.run(None, {"x": BATCH[:3, :95].copy()})
    assert error(EXPECTED, made.run(None, {"x": BATCH})[0]) < 0.01


@pytest.mark.parametrize(
    ("body", "shape", "message"),
    [
        ("y = Conv(x, w)", (1, 3, 5, 5), "does not fit 1 groups"),
        ("y = Conv(x, w)", (1, 2, 5, 2), "smaller than the window along axis 3"),
        ("y = LayerNormalization<axis=1>(x, w)", (1, 2, 3, 3), "cannot be broadcast to"),
        ("y = BatchNormalization(x, v, v, v, v)", (1, 1, 3, 3), "each of 1 channels"),
        ("y = Conv(x, w, v)", (1, 2, 3, 3), "each of 4 channels"),
        ("y = Add(x, w)", (4, 2, 3, 4), "cannot be broadcast"),
        ("r = Reshape(x, s) y = Conv(r, w)", (1, 2, 5, 5), "cannot be reshaped"),
    ],
)
def test_other_wrong_shapes_are_errors_too(body, shape, message):
    io = "(float[a,b,c,d] x) => (float[e,f,g,h] y)"
    model = parse(body, "int64[4] s = {-1, 2, 4, 4}, float[2] v = {1, 2}", io, opset=22)
    converted = convert(with_weights(model, w=np.ones((4, 2, 3, 3), "f")), "bf16", policy=ALL_LOW)
    with pytest.raises(Exception, match=message):
        mezzo.onnx.session(converted).run(None, {"x": np.ones(shape, "f")})


def test_a_bias_does_not_add_rows_to_a_product():
    model = parse("y = Gemm(x, w, w)", io="(float[n,2] x) => (float[m,2] y)")
    with pytest.raises(Exception, match=r"\[2, 2\] cannot be broadcast to \[1, 2\]"):
        mezzo.onnx.session(convert(model, "bf16")).run(None, {"x": X[:1]})


def test_a_norm_in_training_mode_is_not_run_on_its_running_statistics():
    model = parse("y = BatchNormalization<training_mode=1>(x, v, v, v, v)", "float[2] v = {1, 2}")
    model.graph.node[0].output.extend(["", ""])
    with pytest.raises(Exception, match="training mode it needs all three outputs"):
        mezzo.onnx.session(convert(model, "bf16", policy=ALL_LOW)).run(None, {"x": X})


LOOP = (
    "y = Loop (two, yes, x) <body = b (int64 i, bool c, float[n,96] s) => "
    "(bool d, float[n,96] t) { d = Identity(c) h = MatMul(s, w) t = Mul(h, scale) }>"
)
BRANCHES = (
    "y = If (asked) <then_branch = t () => (float[n,96] a) { a = MatMul(x, w) }, "
    "else_branch = e () => (float[n,96] b) { r = Relu(x) h = MatMul(r, w) b = MatMul(w, h) }>"
)


@pytest.mark.parametrize("body", [LOOP, BRANCHES], ids=["loop", "branches"])
@pytest.mark.parametrize("as_node", [False, True])
def test_subgraphs_read_large_weights_of_the_outer_graph(body, as_node):
    io = "(float[n,96] x, bool asked) => (float[n,96] y)"
    w, scale = RANDOM.standard_normal((2, 96, 96), np.float32)
    model = with_weights(parse(body, "int64 two = {2}, bool yes = {1}", io), w=w, scale=scale)
    if as_node:
        value = model.graph.initializer.pop(2)
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=value))
    made = quietly(mezzo.onnx.session, convert(model, "bf16", policy=ALL_LOW))
    for asked in (True, False):
        feed = {"x": BATCH[:96], "asked": np.array(asked)}
        assert error(session(model).run(None, feed), made.run(None, feed)) < 0.01


TRANSPOSING = parse(
    "h = Cast<to=16>(x) t = Transpose<perm=[1,2,0]>(h) f = Cast<to=1>(t) y = MatMul(f, w)",
    weights="",
    io="(float[2,2,2] x, float[2,2] w) => (float[2,2,2] y)",
)


@pytest.mark.parametrize("disabled", [None, "GeluFusion"])
def test_an_fp32_product_reads_a_transpose_in_bf16(disabled):
    options = onnxruntime.SessionOptions()
    if disabled:
        options.add_session_config_entry("optimization.disable_specified_optimizers", disabled)
    feed = {"x": BATCH[0, :8].reshape(2, 2, 2), "w": X}
    made = mezzo.onnx.session(TRANSPOSING, options)
    assert error(run_exactly(TRANSPOSING, feed), made.run(None, feed)) < 1e-6


def test_declined_nodes_are_restored_also_in_subgraphs():
    model = parse(
        "h = MatMul(x, w) c = Atan(h) y = If (yes) <"
        "then_branch = t () => (float[2,2] a) { m = Mean(c, w) a = Sinh(m) }, "
        "else_branch = e () => (float[2,2] b) { b = Softsign(c) }>",
        io="(float[2,2] x, bool yes) => (float[2,2] y)",
        opset=22,
    )
    made = mezzo.onnx.session(convert(model, "bf16", policy=ALL_LOW))
    for feed in ({"x": X, "yes": np.array(True)}, {"x": X, "yes": np.array(False)}):
        assert error(run_exactly(model, feed), made.run(None, feed)) < 0.01


def test_products_in_two_graphs_run_on_any_runtime():
    model = parse(
        "h = MatMul(x, w) y = Loop (two, yes, h) <body = b (int64 i, bool c, float[2,2] s) => "
        "(bool d, float[2,2] t) { d = Identity(c) t = MatMul(s, w) }>",
        "float[2,2] w = {0.5, 0.25, -0.25, 1.0}, int64 two = {2}, bool yes = {1}",
    )
    converted = convert(model, "bf16")
    if tuple(map(int, onnxruntime.__version__.split(".")[:3])) >= (1, 24, 4):
        made = mezzo.onnx.session(converted)
    else:
        with pytest.warns(UserWarning, match=r"all but one run in fp32; .* 1\.24\.4"):
            made = mezzo.onnx.session(converted)
    assert error(run_exactly(model, {"x": X}), made.run(None, {"x": X})) < 0.01


def test_a_raised_opset_loses_no_op_that_the_runtime_had():
    io = "(float[1,2,4] x) => (float[1,2,4] y)"
    model = parse("c = Conv(x, w) y = LpNormalization(c)", "float[2,2,1] w = {1, 2, 3, 4}", io, 17)
    feed = {"x": RANDOM.uniform(1, 2, (1, 2, 4)).astype("f")}
    made = mezzo.onnx.session(convert(model, "bf16"))
    assert error(session(model).run(None, feed), made.run(None, feed)) < 0.01


def test_inputs_and_outputs_in_bf16_stay_so():
    made = mezzo.onnx.session(convert(ORIGINAL, "bf16", keep_io_types=False))
    assert [port.type for port in made.get_inputs() + made.get_outputs()] == [
        "tensor(bfloat16)"
    ] * 2
    halves = (BATCH.view(np.uint32) >> 16).astype(np.uint16)
    result = np.zeros(EXPECTED.shape, np.uint16)
    binding = made.io_binding()
    bf16 = onnx.TensorProto.BFLOAT16
    binding.bind_input("x", "cpu", 0, bf16, halves.shape, halves.ctypes.data)
    binding.bind_output("y", "cpu", 0, bf16, result.shape, result.ctypes.data)
    made.run_with_iobinding(binding)
    assert error(EXPECTED, (result.astype(np.uint32) << 16).view(np.float32)) < 0.01


def test_bad_arguments_name_the_cause(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        mezzo.onnx.session(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="SessionOptions, but got dict"):
        mezzo.onnx.session(CONVERTED, {})
    monkeypatch.setattr(onnxruntime, "__version__", "1.23.2")
    with pytest.raises(ValueError, match=r"1\.24 or later, but this is 1\.23\.2; upgrade it"):
        mezzo.onnx.session(CONVERTED)


PLUGIN = f"""
import os, numpy as np, onnxruntime as ort
library = "{Path(mezzo.__file__).parent}/libmezzo_provider.so"
ort.register_execution_provider_library("mezzo", library)
options = ort.SessionOptions()
options.intra_op_num_threads = 1
devices = [d for d in ort.get_ep_devices() if d.ep_name == "{PROVIDER}"]
options.add_provider_for_devices(devices, {{}})
before = os.listdir("/proc/self/task")
np.save("y.npy", ort.InferenceSession("b.onnx", options).run(None, dict(np.load("feed.npz")))[0])
assert os.listdir("/proc/self/task") == before
"""


@pytest.mark.usefixtures("files")
def test_stock_onnx_runtime_loads_the_plugin_which_starts_no_thread():
    run_python(PLUGIN)
    first = np.load("y.npy")
    assert error(EXPECTED, first) < 0.01

    run_python(PLUGIN, ONEDNN_MAX_CPU_ISA="AVX2")
    assert error(first, np.load("y.npy")) < 1e-4


def bench(line):
    return subprocess.run([PROGRAM, "bench", *line.split()], capture_output=True, text=True)


@pytest.mark.usefixtures("files")
def test_bench_prints_both_models_side_by_side():
    done = bench("a.onnx b.onnx --data feed.npz --seconds 0.05 --threads 1")
    assert (done.returncode, done.stderr) == (0, "")
    assert "1 sample such as x=300x96" in done.stdout
    rows = {line[:18].strip(): line[18:].split() for line in done.stdout.splitlines()[4:-2]}
    assert [*rows] == [
        *("latency, median", "latency, 90%", "throughput"),
        *("memory, resident", "memory, peak", "file", "error"),
    ]
    assert done.stdout.endswith("100% of the arithmetic; nothing falls back.\n")
    assert rows["file"][-1] == "0.50x"
    actual = mezzo.onnx.session("b.onnx").run(None, {"x": BATCH})[0]
    assert float(rows["error"][0]) == pytest.approx(error(EXPECTED, actual), rel=0.05)


def test_bench_loads_an_fp32_product_of_a_transpose_in_bf16(tmp_path):
    onnx.save(TRANSPOSING, path := tmp_path / "model.onnx")
    done = bench(f"{path} {path} --seconds 0.01")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.usefixtures("files")
def test_bench_says_when_its_error_tells_nothing():
    np.savez("nan.npz", x=BATCH * np.nan)
    assert "hold no finite number" in bench("a.onnx b.onnx --data nan.npz --seconds 0.01").stderr


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.onnx absent.onnx", "absent.onnx"),
        ("a.onnx b.onnx --threads 0", "--threads"),
        ("a.onnx b.onnx --seconds never", "--seconds"),
        ("a.onnx b.onnx --shape x=2x5", "cannot run a.onnx"),
    ],
)
def test_bench_refuses_bad_input(line, message):
    done = bench(line)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
