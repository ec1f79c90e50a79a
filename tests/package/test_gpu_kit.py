"""`make gpu-kit` in a bare clone, and the kit with no network. Run by `make check-package`."""

import re
import shutil
import sys
import time
import zipfile
from pathlib import Path

import pytest

import build_gpu_kit
from gpu_kit import processes
from venvs import attempt, from_conda_forge, run

STAGES = ["kernels", "training", "distributed", "warm-up", "eager", "compiled", "host-time"]
OFFLINE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
NO_GPU = ["env", "CUDA_VISIBLE_DEVICES="]


@pytest.fixture
def kit(kit_source, tmp_path):
    """A copy, as on another machine."""
    return Path(shutil.copytree(kit_source / "build/gpu-kit", tmp_path / "kit"))


@pytest.fixture
def target(venv_with):
    venv = venv_with("2.11")
    venv.pip("uninstall", "--yes", "mezzo")
    venv.pip("install", "hypothesis", "pytest", "transformers")
    return venv


def results_in(folder):
    table = (folder / "summary.txt").read_text()
    return dict(re.findall(r"^(\S+) +cpu +(\D+?) +\d+ ", table, re.MULTILINE))


def test_it_is_small_and_leaves_the_clone_clean(kit_source, kit):
    assert int(run("du", "--summarize", "--bytes", kit).split()[0]) <= 55 * 2**20
    assert run("git", "status", "--porcelain", cwd=kit_source) == ""
    assert not (kit_source / ".env").exists()
    assert len(list(kit.glob("wheels/mezzo-*-0torch2.11-cp312-*.whl"))) == 1


def test_one_that_is_too_large_is_refused(tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(55 * 2**20 + 1)
    with pytest.raises(SystemExit, match="may have 55; shrink or remove weights"):
        build_gpu_kit.require_small(tmp_path)


def test_a_wheel_has_machine_code_for_three_gpus_and_ptx_for_the_others(kit, tmp_path):
    (wheel,) = kit.glob("wheels/mezzo-*.whl")
    library = zipfile.ZipFile(wheel).extract("mezzo/libmezzo_cuda.so", tmp_path)
    cuobjdump = from_conda_forge("cuda-cuobjdump", tmp_path / "tools") / "bin/cuobjdump"
    for binary in (library, kit / "kernel_test"):
        listing = run(cuobjdump, "--list-elf", "--list-ptx", binary)
        assert set(re.findall(r"sm_(\d+)\.cubin", listing)) >= {"80", "89", "90"}
        assert set(re.findall(r"sm_(\d+)\.ptx", listing)) == {"75", "90"}


def test_with_no_network_and_no_gpu_it_runs_every_stage_and_says_so(kit, target, tmp_path):
    if attempt(*OFFLINE, "true").returncode != 0:
        pytest.skip("needs the permission to make a network namespace")
    packages, start = target.pip("freeze"), time.monotonic()
    output = target.run(*OFFLINE, *NO_GPU, "python", kit / "run.py", tmp_path / "out")
    assert time.monotonic() - start < 9 * 60
    assert "No GPU was found, so every stage runs on the CPU" in output
    assert results_in(tmp_path / "out") == dict.fromkeys(STAGES, "passed") | {"kernels": "no GPU"}
    assert len(re.findall(r"^\S+ +(?:eager|compiled) +[14] +O2 ", output, re.MULTILINE)) == 12
    assert len(list((tmp_path / "out").rglob("*"))) <= 8
    assert target.pip("freeze") == packages


def test_it_goes_on_after_a_stage_that_fails(kit, target, tmp_path):
    (kit / "kernel_test").unlink()
    (kit / "benchmarks/gpu/host_time.py").write_text("print('measured')")
    stages = ["--stage=kernels", "--stage=host-time"]
    result = target.attempt(*NO_GPU, "python", kit / "run.py", tmp_path / "out", *stages)
    assert result.returncode == 1
    assert results_in(tmp_path / "out") == {"kernels": "FAILED", "host-time": "passed"}


def test_another_python_is_told_the_cure(kit, venv_with, tmp_path):
    result = venv_with("none").attempt("python", kit / "run.py", tmp_path / "out")
    assert result.returncode == 1
    assert "KIT_PYTHON" in (tmp_path / "out/summary.txt").read_text()


def test_a_deadline_ends_a_stage_and_what_it_has_started(tmp_path):
    stubborn = "trap '' INT; (sleep 8; touch survivor) & wait"
    commands = {
        tmp_path / "slow.log": ["sh", "-c", stubborn],
        tmp_path / "quick.log": [sys.executable, "-c", "exit(3)"],
    }
    start = time.monotonic()
    endings = list(processes.run_together(commands, start + 7, tmp_path, {"PATH": "/usr/bin:/bin"}))
    assert [(end.log.stem, end.status) for end in endings] == [("quick", 3), ("slow", None)]
    time.sleep(start + 9 - time.monotonic())
    assert not (tmp_path / "survivor").exists()
