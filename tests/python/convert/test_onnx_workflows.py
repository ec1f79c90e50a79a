"""Folders, recorded feeds, and the search's saved result."""

import functools
import itertools
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import mezzo
from graphs import FP16, PROGRAM, X, convert, op_types, parse, quietly, session, with_weights
from sums import model_for, normal


def run(*arguments, status=0, **options):
    done = subprocess.run([PROGRAM, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    return done


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def chain(layers=8):
    """Each layer adds a little error, and the nodes' names are awkward ones."""
    body = " ".join(
        f"m{i} = MatMul({f'h{i - 1}' if i else 'x'}, w{i}) h{i} = Relu(m{i})" for i in range(layers)
    )
    weights = {f"w{i}": np.roll(normal(256, 256, scale=0.09), i) for i in range(layers)}
    model, feed = model_for(f"{body} y = Neg(h{layers - 1})", normal(8, 256), **weights)
    names = ["a", "a.b", "a/b", "*", " a", "m3", "", 'q"\x1b']
    for node, name in zip(model.graph.node[::2], names, strict=False):
        node.name = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    return model, feed


@pytest.mark.parametrize(
    ("target", "tolerance"), [("generic", 6e-4), ("webgpu", 4e-3), ("webgpu", 3e-4)]
)
def test_the_searchs_policy_gives_the_same_model_with_no_data(tmp_path, target, tolerance):
    model, feed = chain()
    rules = mezzo.Policy(rules=[{"scope": "y", "class": "fp32"}])
    options = {"target": target, "policy": rules, "data": feed, "tolerance": tolerance}
    report = mezzo.onnx.convert_file(model, tmp_path / "a.onnx", **options)
    assert report.conversion.runs > 2
    report.save(tmp_path / "report.json")
    mezzo.onnx.Report.load(tmp_path / "report.json").policy.save(tmp_path / "policy.toml")
    again = mezzo.onnx.convert(model, target=target, policy=tmp_path / "policy.toml")
    assert again == onnx.load(tmp_path / "a.onnx") != convert(model, target=target)


def test_on_webgpu_the_search_keeps_the_weights_in_16_bits_and_lists_what_it_moved():
    model, feed = chain()
    report = mezzo.onnx.plan(model, target="webgpu", data=feed, tolerance=4e-3)
    assert report.conversion.low_weight_bytes == report.conversion.weight_bytes
    assert 0 < report.conversion.low_arithmetic < 1
    moved = [node for node in report.nodes if "the search moved" in node.reason]
    assert len(moved) == len(report.conversion.moved) > 0
    assert all(f"  {name}\n" in str(report) for name in report.conversion.moved)


def test_weights_that_need_fp32_do_not_cost_the_other_nodes_their_arithmetic():
    """The first layer cancels the input's offset, which its rounded weights would let through."""
    first = normal(16, 64) - normal(16, 64).mean(0)
    body = "[first] a = MatMul(x, first) b = Relu(a) [second] y = MatMul(b, second)"
    model, feed = model_for(body, normal(8, 16, mean=400), first=first, second=normal(64, 256))
    report = mezzo.onnx.plan(model, target="webgpu", data=feed, tolerance=1e-2)
    assert report.conversion.moved == ["first"]
    assert report.conversion.low_arithmetic == pytest.approx(64 * 256 / (64 * 256 + 16 * 64))


def test_a_policy_for_another_export_warns():
    policy = Path(__file__).parents[2] / "fixtures" / "policy_v2.toml"
    model = parse("[first] h = MatMul(x, w) [other] y = MatMul(h, w)")
    with pytest.warns(UserWarning, match=r'lists 2 nodes that the model lacks, such as "gate"'):
        assert op_types(mezzo.onnx.convert(model, policy=policy), "MatMul")[1] == FP16
    assert mezzo.onnx.plan(model, policy=policy).nodes[0].dtype == "fp32"


def test_the_command_saves_the_policy_and_shows_the_best_error(tmp_path):
    model, feed = chain()
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **feed)
    search = ["--data", "x.npz", "--metric", "y=l2:6e-4", "--time-limit", "600"]
    done = run("convert", "m.onnx", "-o", "a.onnx", *search, "--save-policy=p.toml", cwd=tmp_path)
    assert "best error" in done.stderr
    run("convert", "m.onnx", "-o", "b.onnx", "--policy", "p.toml", cwd=tmp_path)
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_a_search_without_time_stops_after_its_first_plan():
    model, feed = chain()
    with pytest.raises(mezzo.onnx.ToleranceError, match="Raise the time limit") as raised:
        mezzo.onnx.plan(model, data=feed, tolerance=6e-4, time_limit=1e-9)
    assert raised.value.report.conversion.runs == 2


def test_only_nodes_that_a_rule_could_change_are_blamed():
    body = "[product] h = MatMul(x, w) [root] r = Pow(h, power) y = Identity(r)"
    model, feed = model_for(body, abs(normal(8, 2)), w=abs(normal(2, 8)), power=np.float32(9))
    for report in [
        mezzo.onnx.plan(model, data=feed),
        mezzo.onnx.verify(model, convert(model), data=feed),
    ]:
        assert {t.node: t.error_share for t in report.tensors if t.error_share} == {"product": 1}


@pytest.fixture(params=["the repository's blobs", "the cache's blobs"])
def snapshot(tmp_path, request):
    """A repository in Hugging Face's cache, with two models."""
    plain = tmp_path / "plain"
    (plain / "onnx").mkdir(parents=True)
    (plain / "config.json").write_text("{}")
    onnx.save(parse("y = MatMul(x, w)"), plain / "onnx" / "encoder.onnx")
    decoder = parse("present = MatMul(x, w)", "", "(float[2,2] x) => (float[2,600] present)")
    external = {"save_as_external_data": True, "location": "decoder.onnx_data"}
    onnx.save(with_weights(decoder, w=normal(2, 600)), plain / "onnx" / "decoder.onnx", **external)
    blobs, snapshot = tmp_path / "repo" / "blobs", tmp_path / "repo" / "snapshots" / "main"
    blobs.mkdir(parents=True)
    (snapshot / "onnx").mkdir(parents=True)
    for number, (name, data) in enumerate(contents(plain).items()):
        if request.param == "the cache's blobs":
            shared = tmp_path / "repo" / "hub" / "blobs" / "0a" / f"0a{number}"
            shared.parent.mkdir(parents=True, exist_ok=True)
            (blobs / str(number)).symlink_to(shared)
        (blobs / str(number)).write_bytes(data)
        (snapshot / name).symlink_to(blobs / str(number))
    return snapshot


def test_a_folder_has_its_models_converted_and_the_rest_copied(snapshot, tmp_path):
    output = tmp_path / "new" / "fp16"
    run("convert", snapshot, "-o", output, "--low-io", "present*")
    assert contents(output).keys() == contents(snapshot).keys()
    assert not any(path.is_symlink() for path in output.rglob("*"))
    for name, result in [("encoder", np.float32), ("decoder", np.float16)]:
        model = output / "onnx" / f"{name}.onnx"
        assert op_types(onnx.load(model), "MatMul") == [FP16]
        assert session(model).run(None, {"x": X})[0].dtype == result


def test_a_warning_names_its_model_and_only_convert_takes_a_folder(snapshot, tmp_path):
    done = run("convert", snapshot, "-o", tmp_path / "out", "--dtype=bf16", "--target=cpu")
    for name in ["encoder", "decoder"]:
        assert f"onnx/{name}.onnx: ONNX Runtime's CPU provider has no bf16" in done.stderr
    assert "name an .onnx file" in run("verify", snapshot, tmp_path / "out", status=2).stderr


@pytest.mark.parametrize("inside", ["", "onnx/encoder.onnx"])
def test_converting_in_place_leaves_the_caches_blobs_alone(snapshot, inside):
    blobs = snapshot.parents[1] / "blobs"
    before = contents(blobs)
    run("convert", snapshot / inside, "-o", snapshot / inside)
    assert op_types(onnx.load(snapshot / "onnx" / "encoder.onnx"), "MatMul") == [FP16]
    assert (
        "blobs"
        in run("convert", snapshot / "onnx/encoder.onnx", "-o", blobs / "0", status=2).stderr
    )
    assert contents(blobs) == before


def test_a_link_in_the_output_does_not_lead_to_the_inputs_weights(snapshot, tmp_path):
    plain, output = tmp_path / "plain", tmp_path / "out"
    (output / "onnx").mkdir(parents=True)
    (output / "onnx/decoder.onnx_data").symlink_to(plain / "onnx/decoder.onnx_data")
    before = contents(plain)
    run("convert", plain, "-o", output)
    assert contents(plain) == before
    assert session(output / "onnx/decoder.onnx").run(None, {"x": X})[0].shape == (2, 600)


def test_a_folder_may_have_many_files_and_models_of_one_name(tmp_path):
    for part in ["unet", "vae"]:
        (tmp_path / "in" / part).mkdir(parents=True)
        onnx.save(parse("y = MatMul(x, w)"), tmp_path / "in" / part / "model.onnx")
    for number in range(100):
        (tmp_path / "in" / f"{number}.txt").touch()
    mezzo.onnx.record(session(parse("y = Neg(x)")), tmp_path / "feeds/vae/model").run(
        None, {"x": X}
    )
    few_files = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (64, 64))
    done = run("convert", "in", "-o", "out", "--data", "feeds", cwd=tmp_path, preexec_fn=few_files)
    assert len(contents(tmp_path / "out")) == 102
    assert done.stderr.count("not verified") == done.stderr.count("unet/model.onnx is not") == 1


def test_recorded_feeds_serve_a_folder(snapshot, tmp_path):
    recorder = mezzo.onnx.record(session(parse("y = MatMul(x, w)")), tmp_path / "feeds" / "encoder")
    assert recorder.get_inputs()[0].name == "x"
    for scale in (1, 2):
        (y,) = recorder.run(None, {"x": X * scale})
    assert np.allclose(y, 2 * X @ np.float32([[0.5, 0.25], [-0.25, 1]]))
    search = ["--data", tmp_path / "feeds", "--report", tmp_path / "r.json", "--tolerance"]
    run("convert", snapshot, "-o", tmp_path / "out", *search, "1e-9", status=1)
    assert not (tmp_path / "out").exists()
    done = run("convert", snapshot, "-o", tmp_path / "out", *search, "0.01")
    assert "decoder.onnx is not verified" in done.stderr
    assert mezzo.onnx.Report.load(tmp_path / "r.onnx.encoder.json").verification.samples == 2


def test_a_recording_adds_to_an_earlier_one_and_takes_any_name(tmp_path):
    io = "(float[2,2] file, seq(float[2,2]) more) => (float[2,2] y)"
    model = parse("a = SequenceAt(more, i) y = Add(file, a)", "int64 i = {1}", io)
    for _ in range(2):
        mezzo.onnx.record(session(model), tmp_path).run(["y"], {"file": X, "more": [X, -X]})
    assert len(list(tmp_path.iterdir())) == 2
    assert np.array_equal(np.load(tmp_path / "00001.npz")["more/1"], -X)
    assert mezzo.onnx.verify(model, model, data=tmp_path).verification.samples == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "out.onnx"], "the output must be one too"),
        (["-o", "out", "--low-io", "past*"], 'matches "past*"'),
        (["-o", "out", "--data", "."], "has no samples for any model"),
        (["-o", "out", "--save-policy", "p.toml"], "is for one model"),
    ],
)
def test_a_wrong_argument_for_a_folder_writes_nothing(snapshot, tmp_path, arguments, message):
    assert message in run("convert", snapshot, *arguments, status=2, cwd=tmp_path).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plain", "repo"]


def test_a_file_that_may_not_be_written_is_not_replaced(tmp_path):
    path = tmp_path / "only.onnx"
    onnx.save(parse("y = MatMul(x, w)"), path)
    path.chmod(0o444)
    before = path.read_bytes()
    # Without its capabilities, root is bound by permissions too.
    prefix = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
    done = subprocess.run([*prefix, PROGRAM, "convert", path, "-o", path], capture_output=True)
    assert (done.returncode, path.read_bytes()) == (2, before)
    assert b"Permission denied" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_writing_leaves_no_draft(tmp_path, number):
    onnx.save(parse("y = MatMul(x, w)"), tmp_path / "in.onnx")
    (tmp_path / "notes").mkdir()
    # The report is a pipe that nobody reads, so the program waits with the model's draft written.
    pipe = tmp_path / "notes" / "report.html"
    os.mkfifo(pipe)
    line = [PROGRAM, "convert", "in.onnx", "-o", "out.onnx", "--report", pipe]
    with subprocess.Popen(line, cwd=tmp_path) as process:
        pipe.read_bytes()  # The program's trial of whether it can write there.
        for _ in itertools.takewhile(lambda _: not holds_draft(process, tmp_path), range(1000)):
            time.sleep(0.01)
        assert holds_draft(process, tmp_path)
        process.send_signal(number)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.onnx", "notes"]


def holds_draft(process, folder):
    try:
        links = list(Path(f"/proc/{process.pid}/fd").iterdir())
        return any(
            link.readlink().parent == folder and link.stat().st_size > 0
            for link in links
            if link.readlink().name != "in.onnx"
        )
    except FileNotFoundError:  # One was closed meanwhile.
        return False


def test_a_models_control_characters_are_spelled_out_in_python():
    model = parse("y = my.Op(x)", "", domains=["my"])
    model.graph.node[0].op_type = "Op\x1b[2J"
    with pytest.warns(UserWarning, match=r"Op\\x1b\[2J|no node has"):
        mezzo.onnx.convert(model)
    with pytest.raises(ValueError, match=r"Op\\x1b\[2J"):
        quietly(mezzo.onnx.convert, model, policy=mezzo.Policy(unknown="error"))
