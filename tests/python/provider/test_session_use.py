"""Sessions among other programs: their arrays, their options, and libraries that open models."""

import gc
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16
from onnxruntime import InferenceSession, OrtValue, SessionOptions

import mezzo
from graphs import BF16, convert, parse, with_weights

PROVIDER = "MezzoExecutionProvider"
CPU = ["CPUExecutionProvider"]
FOLDER_KEY = "session.model_external_initializers_file_folder_path"
EYE = np.eye(64, dtype=np.float32)
ONES = {"x": np.ones((1, 64), np.float32)}


def scaling(factor, dtype="bf16"):
    io = "(float[n,64] x) => (float[n,64] y)"
    model = with_weights(parse("y = MatMul(x, w)", "", io), w=factor * EYE)
    return model if dtype == "fp32" else convert(model, dtype)


def saved(model, folder, location="model.onnx.data"):
    folder.mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location=location)
    return folder / "model.onnx"


def factor_of(session):
    return session.run(None, ONES)[0][0, 0]


def test_a_session_names_the_file_that_it_was_given(tmp_path):
    path = saved(scaling(1), tmp_path / "a")
    assert mezzo.onnx.session(path)._model_path == str(path)
    assert mezzo.onnx.session(scaling(1))._model_path is None


def caching():
    body = "h = MatMul(x, w) present = Concat<axis = 0>(past, h) y = MatMul(present, w)"
    io = "(float[1,2] x, float[n,2] past) => (float[m,2] y, float[m,2] present)"
    model = parse(body, "float[2,2] w = {1, 2, 3, 4}", io)
    return mezzo.onnx.session(convert(model, "bf16", keep_io_types=["x", "y"]))


def test_a_bf16_cache_is_fed_back_and_outlives_its_session():
    session, caches = caching(), [np.zeros((0, 2), bfloat16)]
    for step in (1, 2, 3):
        y, cache = session.run(None, {"x": np.float32([[step, step]]), "past": caches[-1]})
        caches.append(cache)
    assert isinstance(session, InferenceSession)
    del session, cache
    gc.collect()
    assert (y.dtype, y.tolist()) == (np.float32, [[22, 32], [44, 64], [66, 96]])
    for step, cache in enumerate(caches):
        assert (cache.dtype, cache.tolist()) == (bfloat16, [[4, 6], [8, 12], [12, 18]][:step])
    assert not caches[-1].flags.owndata


@pytest.mark.parametrize("outputs", [["y"], ["present", "y"]])
def test_bf16_inputs_may_be_views_lists_or_the_runtimes_values(outputs):
    past = np.array([[1, 0], [2, 1]], bfloat16)
    value = OrtValue.ortvalue_from_numpy_with_onnx_type(past.view(np.uint16), BF16)
    for same in (np.asfortranarray(past), [[1, 0], [2, 1]], value):
        results = caching().run(outputs, {"x": [[1, 1]], "past": same})
        assert len(results) == len(outputs)
        assert results[-1].tolist() == [[1, 2], [5, 8], [22, 32]]


@pytest.mark.parametrize("dtype", [np.float32, np.uint16])
def test_an_array_of_another_type_is_not_taken_for_bf16(dtype):
    with pytest.raises(Exception, match=r"Unexpected input data type.*bfloat16"):
        caching().run(None, {"x": np.ones((1, 2), "f"), "past": np.ones((1, 2), dtype)})


@pytest.mark.parametrize("shape", [(), (0,), (3,)])
def test_an_input_that_is_an_output_comes_back_as_a_copy(shape):
    port = f"bfloat16{list(shape) or ''}"
    model = parse("y = Identity(x)", "", f"({port} x) => ({port} x, {port} y)")
    x = np.full(shape, 1.5, bfloat16)
    for result in mezzo.onnx.session(model).run(None, {"x": x}):
        assert (result.shape, result.tolist()) == (shape, x.tolist())
        assert not np.shares_memory(result, x)


def test_strings_and_sequences_need_a_run_without_bf16_outputs():
    body = "y = Identity(x) z = SequenceConstruct(f)"
    io = "(bfloat16[1] x, float[1] f) => (bfloat16[1] y, seq(float[1]) z)"
    session = mezzo.onnx.session(parse(body, "", io))
    feed = {"x": np.ones(1, bfloat16), "f": np.float32([2])}
    assert session.run(["z"], feed) == [[2]]
    with pytest.raises(TypeError, match="in a run of their own"):
        session.run(None, feed)
    io = "(bfloat16[1] x, string[1] s) => (bfloat16[1] y, string[1] t)"
    session = mezzo.onnx.session(parse("y = Identity(x) t = Identity(s)", "", io))
    feed = {"x": np.ones(1, bfloat16), "s": np.array(["a"], object)}
    assert session.run(["t"], feed) == ["a"]
    with pytest.raises(TypeError, match=r'"s" is a tensor\(string\).*keep_io_types'):
        session.run(None, feed)


def with_folder(folder):
    options = SessionOptions()
    options.add_session_config_entry(FOLDER_KEY, str(folder))
    return options


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_folder_of_weights_means_what_it_means_to_the_runtime(tmp_path, in_memory):
    plain, small = (saved(scaling(1, dtype), tmp_path / dtype) for dtype in ("fp32", "bf16"))
    plain_twice = saved(scaling(2, "fp32"), tmp_path / "fp32 twice").parent
    small_twice = saved(scaling(2), tmp_path / "bf16 twice").parent
    stock = InferenceSession(plain.read_bytes() if in_memory else plain, with_folder(plain_twice))
    for path, folder in [(plain, plain_twice), (small, small_twice)]:
        source = onnx.load(path, load_external_data=False) if in_memory else path
        options = with_folder(folder)
        with ThreadPoolExecutor(2) as pool:
            sessions = list(pool.map(mezzo.onnx.session, [source] * 4, [options] * 4))
        assert [factor_of(each) for each in sessions] == [factor_of(stock)] * 4
        assert options.get_session_config_entry(FOLDER_KEY) == str(folder)


def test_a_folder_of_weights_does_not_disturb_a_model_that_has_its_own(tmp_path):
    assert factor_of(mezzo.onnx.session(scaling(3), with_folder(tmp_path / "absent"))) == 3


def test_weights_must_lie_in_the_folder_of_weights(tmp_path):
    model = onnx.load(saved(scaling(1), tmp_path / "a"), load_external_data=False)
    (tmp_path / "b").mkdir()
    with pytest.raises(ValueError, match=r"which is missing; put it in .*/b"):
        mezzo.onnx.session(model, with_folder(tmp_path / "b"))
    model.graph.initializer[0].external_data[0].value = "../a/model.onnx.data"
    with pytest.raises(ValueError, match=r"outside .*/b; put it inside"):
        mezzo.onnx.session(model, with_folder(tmp_path / "b"))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_external_initializers_replace_those_of_the_file(tmp_path, dtype):
    model = scaling(1, dtype)
    path = saved(model, tmp_path / "a")
    if dtype == "fp32":
        path.with_suffix(".onnx.data").unlink()
        value = OrtValue.ortvalue_from_numpy(2 * EYE)
    else:
        twice = (2 * EYE).astype(bfloat16).view(np.uint16)
        value = OrtValue.ortvalue_from_numpy_with_onnx_type(twice, BF16)
    options = SessionOptions()
    options.add_external_initializers([model.graph.initializer[0].name], [value])
    assert factor_of(mezzo.onnx.session(path, options)) == 2


def test_files_in_memory_serve_a_model_without_bf16_and_are_refused_otherwise(tmp_path):
    data, options = (2 * EYE).tobytes(), SessionOptions()
    options.add_external_initializers_from_files_in_memory(["model.onnx.data"], [data], [len(data)])
    plain = onnx.load(saved(scaling(1, "fp32"), tmp_path / "a"), load_external_data=False)
    assert factor_of(mezzo.onnx.session(plain, options)) == 2
    with pytest.raises(ValueError, match="from files in memory; write them to a folder"):
        mezzo.onnx.session(saved(scaling(1), tmp_path / "b"), options)


def test_a_model_in_the_runtimes_own_format_loads(tmp_path):
    options = SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    InferenceSession(scaling(3, "fp32").SerializeToString(), options)
    assert factor_of(mezzo.onnx.session(tmp_path / "model.ort")) == 3


def test_a_free_dimension_can_be_fixed():
    options = SessionOptions()
    options.add_free_dimension_override_by_name("n", 1)
    assert mezzo.onnx.session(scaling(1), options).get_inputs()[0].shape == [1, 64]


def from_pretrained(path, options=None):
    """As optimum opens a model."""
    return InferenceSession(path, providers=CPU, provider_options=[{}], sess_options=options)


def test_a_library_opens_saves_and_reopens_a_model_under_the_plugin(tmp_path):
    stock, path = InferenceSession.__init__, saved(scaling(3), tmp_path / "a")
    with mezzo.onnx.plugin():
        session = from_pretrained(path)
    assert InferenceSession.__init__ is stock
    assert (type(session), session.get_providers()) == (InferenceSession, [PROVIDER, *CPU])
    shutil.copytree(Path(session._model_path).parent, tmp_path / "b")
    with mezzo.onnx.plugin():
        again = from_pretrained(tmp_path / "b" / "model.onnx")
    assert factor_of(session) == factor_of(again) == 3


def test_models_in_one_block_may_share_options_and_lack_bf16():
    options = SessionOptions()
    with mezzo.onnx.plugin():
        sessions = [
            from_pretrained(scaling(2, dtype).SerializeToString(), options)
            for dtype in ("fp32", "bf16", "fp32", "bf16")
        ]
    assert [factor_of(each) for each in sessions] == [2] * 4
    assert sessions[0].get_providers() == CPU


def test_a_subclass_keeps_its_methods_and_gets_bf16_arrays():
    class Named(InferenceSession):
        name = "mine"

    model = convert(scaling(2, "fp32"), "bf16", keep_io_types=False)
    with mezzo.onnx.plugin():
        session = Named(model.SerializeToString(), disabled_optimizers=["GeluFusion"])
    assert session.name == "mine"
    assert session.run(None, {"x": np.ones((1, 64), bfloat16)})[0].tolist() == [[2] * 64]


def test_other_threads_and_other_providers_are_left_alone():
    model = parse("y = Identity(x)", "", "(bfloat16[1] x) => (bfloat16[1] y)").SerializeToString()
    with mezzo.onnx.plugin(), ThreadPoolExecutor(1) as pool:
        assert PROVIDER not in pool.submit(InferenceSession, model).result().get_providers()
        with pytest.warns(UserWarning, match="not in available provider names"):
            other = InferenceSession(model, providers=["OtherExecutionProvider", *CPU])
        assert PROVIDER not in other.get_providers()
        assert PROVIDER in InferenceSession(model).get_providers()


def test_blocks_nest_and_an_error_leaves_the_runtime_as_it_was(tmp_path):
    stock = InferenceSession.__init__
    with pytest.raises(FileNotFoundError), mezzo.onnx.plugin():  # noqa: PT012
        with mezzo.onnx.plugin():
            assert factor_of(mezzo.onnx.session(scaling(2))) == 2
        assert factor_of(from_pretrained(scaling(3).SerializeToString())) == 3
        from_pretrained(tmp_path / "absent.onnx")
    assert InferenceSession.__init__ is stock


def test_a_block_that_opens_no_bf16_model_says_so():
    with pytest.warns(UserWarning, match="convert the model first") as said, mezzo.onnx.plugin():
        from_pretrained(scaling(1, "fp32").SerializeToString())
    assert said[0].filename == __file__


@pytest.mark.slow
def test_optimum_and_sentence_transformers_run_and_save_under_the_plugin(tmp_path):
    """They need an older transformers than the other tests do, so they get their own venv."""
    python = tmp_path / "venv" / "bin" / "python"
    packages = ["optimum-onnx", "sentence-transformers", "datasets"]
    for command in (
        [sys.executable, "-m", "venv", "--system-site-packages", tmp_path / "venv"],
        [python, "-m", "pip", "install", "--quiet", *packages],
        [python, Path(__file__).with_name("under_libraries.py")],
    ):
        subprocess.run(command, check=True, cwd=tmp_path)
