"""scikit-build-core's backend, for machines that have neither the compiler nor the libraries.

It fetches both, builds against the torch that is installed, and bundles the libraries in the wheel.
docs/install.md lists the settings.
"""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import site
import sys
import tempfile
import tomllib
from pathlib import Path

import pybind11
from scikit_build_core import build as base

import bundle
import toolchain

Settings = dict[str, str | list[str]]

_PROJECT = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())
OLDEST_TORCH = _PROJECT["project"]["optional-dependencies"]["torch"][0].removeprefix("torch>=")
# Machine code for Ampere, Ada and Hopper. Turing and the later GPUs translate PTX at first use.
CUDA_ARCHITECTURES = "75-virtual;80-real;89-real;90"
FOLDER = Path("build/wheel").resolve()


def _switch(settings: Settings, name: str, default: bool) -> bool:
    choice = settings.get(name, "true" if default else "false")
    if choice not in ("true", "false"):
        sys.exit(f"error: -C{name} is true or false, but got {choice!r}")
    return choice == "true"


def _bundles(settings: Settings) -> bool:
    """Without build isolation the solver is missing, and the libraries are the user's own."""
    return _switch(settings, "bundle", importlib.util.find_spec("rattler") is not None)


def _asked_torch(settings: Settings) -> str:
    choice = settings.get("torch", "installed")
    if choice in ("installed", "none"):
        return choice
    if not isinstance(choice, str) or not re.fullmatch(r"\d+\.\d+", choice):
        sys.exit(f"error: -Ctorch is installed, none or a version such as 2.13, but got {choice!r}")
    if _numbers(choice) < _numbers(OLDEST_TORCH):
        sys.exit(f"error: mezzo needs torch {OLDEST_TORCH} or later, but got -Ctorch={choice}")
    return choice


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in version.split(".")[:2])


def _find_torch(settings: Settings) -> tuple[str, Path] | None:
    """The minor version, and the package's folder."""
    asked = _asked_torch(settings)
    if asked == "none":
        return None
    # pip's isolation takes the last two off sys.path, but they are where mezzo is going.
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    places = [*sys.path, *user, *site.getsitepackages()]
    found = next(iter(importlib.metadata.distributions(name="torch", path=places)), None)
    version = ".".join(found.version.split(".")[:2]) if found else None
    if asked not in ("installed", version):
        sys.exit(f"error: -Ctorch={asked} needs that torch: pip install 'torch=={asked}.*'")
    if found is None or version is None or _numbers(version) < _numbers(OLDEST_TORCH):
        print(f"Without torch {OLDEST_TORCH} or later, this build leaves out training.", flush=True)
        return None
    return version, Path(str(found.locate_file("torch")))


def _for_base(settings: Settings | None) -> Settings:
    own = ("bundle", "onnx", "torch")
    return {key: value for key, value in (settings or {}).items() if key not in own}


def _defining(**definitions: str | Path) -> Settings:
    return {f"cmake.define.{name}": str(value) for name, value in definitions.items()}


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    asked = _asked_torch(config_settings or {})
    torch = [] if asked in ("installed", "none") else [f"torch=={asked}.*"]
    return base.get_requires_for_build_wheel(_for_base(config_settings)) + torch


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings | None = None
) -> str:
    return base.prepare_metadata_for_build_wheel(metadata_directory, _for_base(config_settings))


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    settings = config_settings or {}
    version, torch = _find_torch(settings) or (None, None)
    own = _defining(MEZZO_TORCH="ON" if torch else "OFF", MEZZO_TORCH_PACKAGE=torch or "")
    with_onnx = _switch(settings, "onnx", True)
    if not with_onnx:
        own |= _defining(MEZZO_ONNX="OFF")
    if not _bundles(settings):
        return base.build_wheel(wheel_directory, own | _for_base(settings), metadata_directory)
    prefix = toolchain.fetch(FOLDER / "toolchain", with_onnx)
    # What CMake remembers of an earlier build may be another torch's.
    shutil.rmtree(FOLDER / "objects", ignore_errors=True)
    # pip builds each time in another folder. This lets them share compiled objects.
    os.environ.setdefault("CCACHE_BASEDIR", str(Path.cwd()))
    os.environ.setdefault("CCACHE_SLOPPINESS", "pch_defines,time_macros")
    os.environ.setdefault("CUDAARCHS", CUDA_ARCHITECTURES)
    own |= {"build-dir": str(FOLDER / "objects")} | _defining(
        CMAKE_CXX_COMPILER=prefix / "bin/g++",
        CMAKE_CXX_COMPILER_LAUNCHER=prefix / "bin/ccache",
        CMAKE_CUDA_COMPILER_LAUNCHER=prefix / "bin/ccache",
        CMAKE_PREFIX_PATH=prefix,
        MEZZO_ONNX="ON" if with_onnx else "OFF",
        pybind11_DIR=pybind11.get_cmake_dir(),
    )
    with tempfile.TemporaryDirectory() as folder:
        bare = Path(folder, base.build_wheel(folder, own | _for_base(settings), metadata_directory))
        return bundle.finish_wheel(bare, prefix, Path(wheel_directory), version)


def get_requires_for_build_sdist(config_settings: Settings | None = None) -> list[str]:
    return base.get_requires_for_build_sdist(_for_base(config_settings))


def build_sdist(sdist_directory: str, config_settings: Settings | None = None) -> str:
    return base.build_sdist(sdist_directory, _for_base(config_settings))


# An editable install bundles nothing, and needs the libraries of environment.yml.
get_requires_for_build_editable = base.get_requires_for_build_editable
prepare_metadata_for_build_editable = base.prepare_metadata_for_build_editable
build_editable = base.build_editable
