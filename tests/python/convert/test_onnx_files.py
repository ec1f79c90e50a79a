"""The `mezzo` program, and what it does to files."""

import json
import os
import resource
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import mezzo
from graphs import (
    FLOAT,
    FP16,
    PROGRAM,
    X,
    case,
    error,
    interface,
    op_types,
    parse,
    session,
    with_weights,
)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(case("needs_data_overflow"), "in.onnx")
    np.savez("feed.npz", x=X)


def run(line, status=0, **options):
    done = subprocess.run(
        [PROGRAM, *line.split()], capture_output=True, text=True, timeout=60, env={}, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def refuses(folder, line, message, **options):
    before = contents(folder)
    assert message in run(line, 2, **options).stderr
    assert contents(folder) == before


def test_convert_verify_search_and_restore(tmp_path):
    summary = run("convert in.onnx -o out.onnx").stdout
    assert "cast" in summary.lower()
    assert onnx.load("out.onnx") == mezzo.onnx.convert(onnx.load("in.onnx"))
    assert "overflow" in run("verify in.onnx out.onnx --data feed.npz", 1).stdout
    assert "synthetic" in run("verify in.onnx out.onnx --value x=0.01 --shape x=2x2").stdout
    searched = run("convert in.onnx -o out.onnx --data feed.npz --tolerance 1e-2 --report r.json")
    assert "run" in searched.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert [node["dtype"] for node in report["nodes"]] == ["fp16", "fp16", "fp32", "fp32"]
    assert report["conversion"]["bytes_after"] == (tmp_path / "out.onnx").stat().st_size
    run("verify in.onnx out.onnx --data feed.npz")
    run("restore out.onnx -o back.onnx")
    assert op_types(onnx.load("back.onnx"), "MatMul") == [FLOAT] * 4


def test_a_search_that_fails_exits_1_with_a_report_and_no_model(tmp_path):
    done = run("convert in.onnx -o out.onnx --data feed.npz --tolerance 1e-9 --report r.json", 1)
    assert "no plan" in done.stderr
    assert not (tmp_path / "out.onnx").exists()
    assert not mezzo.onnx.Report.load("r.json").passed


@pytest.mark.parametrize(
    ("flag", "expected"),
    [("--low-io", [FP16] * 4), ("--low-io past*,present*", [FLOAT, FP16, FLOAT, FP16])],
)
def test_low_io_takes_globs_or_nothing(flag, expected):
    io = "(float[2,2] x, float[2,2] past) => (float[2,2] y, float[2,2] present)"
    onnx.save(parse("y = MatMul(x, past) present = Add(past, y)", "", io), "in.onnx")
    run(f"convert in.onnx {flag} -o out.onnx")
    assert [kind.tensor_type.elem_type for _, kind in interface(onnx.load("out.onnx"))] == expected


def test_a_policy_file_serves_every_command(tmp_path):
    (tmp_path / "p.toml").write_text('[[rule]]\nscope = "h"\nclass = "fp32"\n')
    run("convert in.onnx -o out.onnx --policy p.toml")
    assert op_types(onnx.load("out.onnx"), "MatMul") == [FP16, FLOAT, FP16, FP16]
    run("policy check p.toml")
    assert "p.toml:1" in run("policy explain onnx::MatMul --policy p.toml --scope h").stdout
    assert 'low = ["matmul"' in run("policy show").stdout
    (tmp_path / "p.toml").write_text('fp32 = ["sofmax"]')
    refuses(tmp_path, "policy check p.toml", 'did you mean "softmax"')


def test_names_stay_text_in_the_page(tmp_path):
    model = case("tiny_epsilon")
    model.graph.node[2].name = "</script><img src=x onerror=alert(1)>"
    onnx.save(model, "in.onnx")
    run("convert in.onnx -o out.onnx --data feed.npz --report r.html")
    page = (tmp_path / "r.html").read_text()
    assert "&lt;img src=x" in page
    assert "<img" not in page


def test_the_program_needs_neither_python_nor_torch():
    libraries = subprocess.run(["ldd", PROGRAM], capture_output=True, text=True, check=True).stdout
    names = [line.split()[0] for line in libraries.splitlines()]
    assert any("libonnx" in name for name in names)
    assert not any(word in name for name in names for word in ("python", "torch", "onnxruntime"))


def dense(path, **options):
    weight = np.random.default_rng(0).normal(size=(64, 64)).astype("f")
    model = parse("y = MatMul(x, w)", "", "(float[64,64] x) => (float[64,64] y)")
    onnx.save(with_weights(model, w=weight), path, **options)
    return weight


def assert_multiplies_by(path, weight):
    onnx.checker.check_model(path, full_check=True)
    assert error(weight, session(path).run(None, {"x": np.eye(64, dtype="f")})[0]) < 0.001


def test_external_weights_stay_external_and_the_inputs_files_untouched(tmp_path):
    weight = dense("in.onnx", save_as_external_data=True, location="out.onnx.data")
    before = contents(tmp_path)
    run("convert in.onnx -o out.onnx")
    assert before.items() <= contents(tmp_path).items()
    assert (tmp_path / "out.onnx.2.data").stat().st_size == weight.nbytes // 2
    assert_multiplies_by("out.onnx", weight)
    run("verify in.onnx out.onnx")
    refuses(tmp_path, "convert in.onnx -o out.onnx.data", "would replace")


@pytest.mark.parametrize("external", [False, True])
def test_the_output_may_be_the_input(external):
    weight = dense("in.onnx", save_as_external_data=external, location="in.onnx.data")
    for line in ("convert", "convert", "restore", "convert"):
        run(f"{line} in.onnx -o in.onnx")
        assert_multiplies_by("in.onnx", weight)
    assert op_types(onnx.load("in.onnx"), "MatMul") == [FP16]


def test_a_download_caches_links_are_followed(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    weight = dense("blobs/1", save_as_external_data=True, location="weights")
    (tmp_path / "blobs" / "weights").rename("blobs/2")
    (tmp_path / "snapshot" / "in.onnx").symlink_to("../blobs/1")
    (tmp_path / "snapshot" / "weights").symlink_to("../blobs/2")
    run("convert snapshot/in.onnx -o out.onnx")
    assert_multiplies_by("out.onnx", weight)


def external(name, shape, **entries):
    tensor = onnx.TensorProto(name=name, data_type=FLOAT, dims=shape, data_location=1)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def peak_memory(line):
    """In bytes. A child starts with its parent's peak, so a small parent has to measure."""
    code = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", code, PROGRAM, *line.split()]
    return int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1]) * 1024


def test_a_model_past_2_gb_converts_in_little_memory(tmp_path):
    rows = 1 << 29 | 1 << 20
    model = parse("y = MatMul(x, w)", "", f"(float[1,{rows}] x) => (float[1] y)")
    model.graph.initializer.append(external("w", [rows], location="weights"))
    onnx.save(model, "in.onnx")
    with (tmp_path / "weights").open("wb") as file:
        file.seek(4 * (rows - 1))
        file.write(np.float32(1.5).tobytes())
    assert peak_memory("convert in.onnx -o out.onnx") < 200e6
    assert np.fromfile("out.onnx.data", np.float16, offset=2 * (rows - 2)).tolist() == [0, 1.5]
    onnx.checker.check_model("out.onnx", full_check=True)
    (tmp_path / "out.onnx.data").unlink()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"just some text\n", "is not an ONNX model"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
    ],
)
@pytest.mark.parametrize("command", ["convert", "restore"])
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, command, data, message):
    (tmp_path / "in.onnx").write_bytes(data)
    refuses(tmp_path, f"{command} in.onnx -o out.onnx", message)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole = case("if_captures").SerializeToString()
    for size in range(1, len(whole)):
        (tmp_path / "in.onnx").write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            mezzo.onnx.plan("in.onnx")


@pytest.mark.parametrize("name", ["if_captures", "loop_state", "local_function", "value_creators"])
def test_a_damaged_file_gives_a_model_or_an_error(tmp_path, name):
    random = np.random.default_rng(0)
    whole = case(name).SerializeToString()
    refused = 0
    for _ in range(1000):
        damaged = bytearray(whole)
        for place in random.integers(len(whole), size=random.integers(1, 3)):
            damaged[place] = random.choice([0, 1, 2, 10, 16, 255, *b"mwxy", whole[place] ^ 8])
        (tmp_path / "in.onnx").write_bytes(damaged)
        try:
            mezzo.onnx.plan("in.onnx", random.choice(["fp16", "bf16"]))
        except ValueError:
            refused += 1
    assert 500 < refused < 1000


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent"}, "missing"),
        ({"location": "../weights"}, "outside the model's folder"),
        ({"location": "link"}, "outside the model's folder"),
        ({"location": "short"}, "truncated"),
        ({"location": "short", "length": 8}, "need 16"),
        ({"location": "short", "offset": -1}, "no size"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, entries, message):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "weights").write_bytes(bytes(16))
    (folder / "short").write_bytes(bytes(8))
    (folder / "link").symlink_to("../weights")
    model = parse("y = MatMul(x, w)", "")
    model.graph.initializer.append(external("w", [2, 2], **entries))
    (folder / "in.onnx").write_bytes(model.SerializeToString())
    refuses(folder, "convert model/in.onnx -o model/out.onnx", message)
    with pytest.raises(ValueError, match="pass the model's path"):
        mezzo.onnx.convert(model)


def nested(depth):
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y0"])], "g", [], [])
    for level in range(depth + 1):
        graph.output.append(helper.make_tensor_value_info(f"y{level}", FLOAT, [2, 2]))
        if level == depth:
            break
        other = parse(f"e{level} = Identity(x)", "", f"() => (float[2,2] e{level})").graph
        node = helper.make_node(
            "If", ["c"], [f"y{level + 1}"], then_branch=graph, else_branch=other
        )
        graph = helper.make_graph([node], "g", [], [])
    model = parse("", io="(float[2,2] x, bool c) => ()")
    model.graph.node.extend(graph.node)
    model.graph.output.extend(graph.output)
    return model


def test_nesting_has_a_limit(tmp_path):
    assert op_types(mezzo.onnx.convert(nested(24)), "MatMul") == [FP16]
    onnx.save(nested(25), "in.onnx")
    refuses(tmp_path, "convert in.onnx -o out.onnx", "more than 24 deep")


def functions(bodies):
    header = '<domain: "f", opset_import: ["" : 18, "f" : 1]>'
    tail = " ".join(f"{header} F{i} (p) => (r) {{ {body} }}" for i, body in enumerate(bodies))
    return parse("y = f.F0(x)", domains=["f"], tail=tail)


QUADRUPLE = "a = f.F{0}(p) b = f.F{0}(a) c = f.F{0}(b) r = f.F{0}(c)"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (parse("a = Add(x, y) y = Relu(a)"), "cycle"),
        (parse("y = Relu(nothing)"), "nothing"),
        (parse("y = Relu(x) y = Relu(x)"), "not a valid model"),
        (parse("i = Cast <to = 7> (x) y = Add(x, i)"), "mixes float32 and int64"),
        (parse("y = Relu(x)", opset=99), "opset 99"),
        (functions(["r = f.F1(p)", "r = f.F0(p)"]), "calls itself"),
        (functions([*(QUADRUPLE.format(i + 1) for i in range(20)), "r = Relu(p)"]), "limit"),
    ],
    ids=["cycle", "undefined", "twice", "types", "opset", "recursion", "explosion"],
)
def test_an_invalid_graph_is_refused(tmp_path, model, message):
    onnx.save(model, "in.onnx")
    refuses(tmp_path, "convert in.onnx -o out.onnx", message)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert absent.onnx -o out.onnx", "absent.onnx"),
        ("convert in.onnx -o absent/out.onnx", "absent/out.onnx"),
        ("convert in.onnx -o out.onnx --report absent/r.json", "absent/r.json"),
        ("convert in.onnx -o out.onnx --report r.txt", ".html"),
        ("convert in.onnx -o out.json --report out.json", "would replace"),
        ("convert in.onnx -o feed.npz --data feed.npz", "would replace"),
        ("convert in.onnx -o out.onnx --dtype fp8", "fp8"),
        ("convert in.onnx -o out.onnx --low-io z", 'matches "z"'),
        ("convert in.onnx -o out.onnx --data wrong.npz", "wrong.npz"),
        ("convert in.onnx -o out.onnx --tolerance 0.01", "data"),
        ("convert in.onnx", "-o"),
        ("verify in.onnx in.onnx --shape x=3x3", "x"),
        ("verify in.onnx in.onnx --onnxruntime absent.so", "pip install onnxruntime"),
    ],
)
def test_a_wrong_argument_is_refused(tmp_path, line, message):
    np.savez("wrong.npz", x=np.ones((3, 3)))
    refuses(tmp_path, line, message)


@pytest.mark.parametrize("external", [False, True])
def test_a_disk_that_fills_leaves_the_old_output(tmp_path, external):
    dense("in.onnx", save_as_external_data=external, location="weights")
    (tmp_path / "out.onnx").write_bytes(b"old")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    refuses(tmp_path, "convert in.onnx -o out.onnx --report r.json", "too large", preexec_fn=limit)


def test_a_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    with subprocess.Popen(["cat", "pipe"], stdout=subprocess.PIPE) as reader:
        run("convert in.onnx -o pipe")
        assert onnx.load_from_string(reader.stdout.read()).graph.node
