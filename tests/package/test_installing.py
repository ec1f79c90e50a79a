"""mezzo in plain virtual environments, beside the packages of PyPI. Run by `make check-package`."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest

from venvs import GIT_URL, MODEL, REPOSITORY

ALL_JOBS = Path(__file__).with_name("all_jobs.py")
TRAINING = "import mezzo; mezzo.initialize"
AMP_SCRIPT = REPOSITORY / "tests/fixtures/amp_scripts/gpt.py"
LEANING = [
    "amp_drop_in",
    "casting/test_checkpointing.py",
    "casting/test_policy.py",
    "compat/test_patches.py",
    "compile/test_compile.py",
    "masters/test_edits.py",
    "optim/test_optimizers.py",
    "optim/test_state_dtype.py",
    "parallel/test_distributed.py",
    "train/test_stored_formats.py",
]
TEST_TOOLS = ["hypothesis", "pytest-xdist"]
TEST_TOOLS += ["accelerate", "lightning", "peft", "schedulefree", "transformers"]


def orders(modules):
    """Each module comes first and last, and each pair comes in both orders."""
    rotations = [modules[i:] + modules[:i] for i in range(len(modules))]
    return [*rotations, modules[::-1]]


def check_conversion(venv, also=()):
    venv.run("mezzo", "convert", MODEL, "-o", "small.onnx", "--dtype", "bf16")
    venv.run("mezzo", "verify", MODEL, "small.onnx", "--tolerance", "0.02")
    assert "latency" in venv.run("mezzo", "bench", MODEL, "small.onnx", "--seconds", "0.1")
    for order in orders(["mezzo.onnx", "onnx", "onnxruntime", *also]):
        venv.run("python", ALL_JOBS, MODEL, *order)


def check_drop_in(venv):
    def result(*command):
        output = venv.run("python", *command)
        return json.loads(re.search(r"^{.*", output, re.MULTILINE)[0]), output

    expected, _ = result(AMP_SCRIPT, "--dtype=fp32")
    for name in ("bf16", "fp16"):
        found, output = result("-m", "mezzo.amp", AMP_SCRIPT, f"--dtype={name}")
        assert found["loss"] == pytest.approx(expected["loss"], rel=0.01)
        assert f"mezzo: computed in {name}" in output


def check_everything(venv):
    check_drop_in(venv)
    assert "mezzo O2 bf16" in venv.run("python", "-m", "mezzo.demo", "--steps", "3")
    venv.python("import mezzo.apex; mezzo.apex.install(); from apex import amp; amp.initialize")
    check_conversion(venv, also=["torch", "mezzo.allocator"])


def commands_in_error(venv, cause):
    result = venv.attempt("python", "-c", TRAINING)
    assert result.returncode == 1, result.stdout
    error = result.stdout.partition("ImportError: ")[2]
    assert cause in error
    return re.findall(r"^    (pip .*)", error, re.MULTILINE)


@pytest.mark.parametrize("torch", ["2.11", "2.13", "newest"])
def test_a_wheel_does_every_job(venv_with, wheel_for, torch):
    check_everything(venv_with(torch).install_mezzo(wheel_for(torch)))


@pytest.mark.parametrize("torch", ["2.11", "newest"])
def test_what_leans_on_torchs_private_parts_holds(venv_with, wheel_for, torch):
    venv = venv_with(torch).install_mezzo(wheel_for(torch))
    venv.pip("install", *TEST_TOOLS)
    files = [REPOSITORY / "tests/python" / name for name in LEANING]
    pytest_command = ["python", "-m", "pytest", "--numprocesses=2", "--dist=loadfile"]
    venv.run("env", "OMP_WAIT_POLICY=passive", *pytest_command, *files)


def test_a_git_url_does_every_job(venv_with):
    check_everything(venv_with("2.13").install_mezzo(GIT_URL))


def test_a_build_without_torch_prints_the_command_after_which_it_does_every_job(venv_with):
    venv = venv_with("newest").install_mezzo(GIT_URL, "-Ctorch=none")
    (rebuild,) = commands_in_error(venv, "built without torch")
    venv.run("sh", "-c", rebuild)
    check_everything(venv)


def test_a_wheel_for_another_torch_names_the_cure_and_still_converts(venv_with, wheel_for):
    venv = venv_with("newest").install_mezzo(wheel_for("2.13"))
    assert "pip install 'torch==2.13.*'" in commands_in_error(venv, "built for torch 2.13")
    check_conversion(venv)


@pytest.mark.parametrize("source", ["git", "wheel"])
def test_conversion_needs_no_torch(venv_with, wheel_for, source):
    venv = venv_with("none").install_mezzo(GIT_URL if source == "git" else wheel_for("2.13"))
    assert venv.attempt("python", "-c", "import torch").returncode == 1
    check_conversion(venv)
    assert "pip install torch" in venv.attempt("python", "-c", TRAINING).stdout


def test_a_wheel_asks_for_its_own_torch(venv_with, wheel_for):
    venv = venv_with("none").install_mezzo(wheel_for("2.13"))
    requirements = venv.python("import importlib.metadata as m; print(m.requires('mezzo'))")
    assert re.findall(r"'(torch[^;]*);", requirements) == ["torch==2.13.*"]


def test_the_program_runs_in_another_layout_than_it_was_built_in(venv_with, wheel_for, tmp_path):
    venv = venv_with("none")
    venv.pip("install", "--target", tmp_path, wheel_for("none"))
    venv.run(tmp_path / "bin/mezzo", "convert", MODEL, "-o", tmp_path / "half.onnx")


def test_a_wheel_has_types_headers_and_the_licences_of_what_it_bundles(wheel_for):
    wheel = wheel_for("2.13")
    assert re.fullmatch(r"mezzo-[\d.]+-0torch2\.13-.*-manylinux_2_35_x86_64\.whl", wheel.name)
    names = zipfile.ZipFile(wheel).namelist()
    for part in ("py.typed", "_core.pyi", "_onnx.pyi", "_torch.pyi", "include/mezzo/torch.h"):
        assert f"mezzo/{part}" in names
    for package in ("libonnx", "libprotobuf", "libhwy", "tomlplusplus", "cli11"):
        assert any(name.startswith(f"mezzo/libs/licences/{package}-") for name in names), package
    assert ("mezzo/libmezzo_cuda.so" in names) == bool(shutil.which("nvcc"))
    tops = {re.sub(r"-.*", "", name.partition("/")[0]) for name in names}
    assert tops == {"mezzo"}
