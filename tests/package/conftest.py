import functools
import shutil
from pathlib import Path

import pytest

from venvs import Venv, clone

TORCH = {"2.13": ["torch==2.13.*"], "newest": ["torch"], "none": []}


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
        return Venv(folder / f"torch-{torch}", "onnx", "onnxruntime", *TORCH[torch], *demo)

    yield venv
    if not kept:
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def wheel_for(venv_with, tmp_path_factory):
    @functools.cache
    def wheel(torch):
        folder = tmp_path_factory.mktemp("wheel")
        source = clone(folder / "source")
        venv_with(torch).pip("wheel", "--no-deps", "--wheel-dir", folder, source)
        shutil.rmtree(source)  # With the compiler and the libraries that the build fetched.
        (path,) = folder.glob("*.whl")
        return path

    return wheel
