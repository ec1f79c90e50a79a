import functools
import shutil
import sys
from pathlib import Path

import pytest

from venvs import Venv, clone, from_conda_forge, run

TORCH = {"2.11": ["torch==2.11.0"], "2.13": ["torch==2.13.*"], "newest": ["torch"], "none": []}


def pytest_addoption(parser):
    parser.addoption("--venvs", help="a folder that keeps the environments for the next run")


@pytest.fixture(scope="session")
def venv_with(request, tmp_path_factory):
    """The environment with that torch. Each test installs the mezzo that it needs."""
    kept = request.config.getoption("--venvs")
    folder = Path(kept).resolve() if kept else tmp_path_factory.mktemp("venvs")

    @functools.cache
    def venv(torch):
        demo = ["matplotlib", "tqdm"] if TORCH[torch] else []
        python = sys.executable
        if torch == "2.11":  # It is also the machine that the GPU kit is built for.
            python = from_conda_forge("python 3.12.*", folder / "python-3.12") / "bin/python"
        packages = ("onnx", "onnxruntime", *TORCH[torch], *demo)
        return Venv(folder / f"torch-{torch}", *packages, python=python)

    yield venv
    if not kept:
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def kit_source(tmp_path_factory):
    """A clone in which `make gpu-kit` has run."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    source = clone(tmp_path_factory.mktemp("kit") / "source")
    run("make", "gpu-kit", cwd=source)
    yield source
    shutil.rmtree(source)


@pytest.fixture(scope="session")
def wheel_for(request, venv_with, tmp_path_factory):
    @functools.cache
    def wheel(torch):
        folder = tmp_path_factory.mktemp("wheel")
        arguments = ("wheel", "--no-deps", "--wheel-dir", folder)
        if torch == "2.11" and shutil.which("nvcc"):
            # With the kit's torch, so that the compiler's cache serves both.
            source = request.getfixturevalue("kit_source")
            run(source / "build/gpu-kit-tools/python/bin/python", "-m", "pip", *arguments, source)
        else:
            source = clone(folder / "source")
            venv_with(torch).pip(*arguments, source)
            shutil.rmtree(source)  # With the compiler and the libraries that the build fetched.
        (path,) = folder.glob("*.whl")
        return path

    return wheel
