"""The compiler and the C++ libraries that a wheel is built with, from conda-forge."""

import asyncio
import json
import platform
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import create_env

# Their versions are those of environment.yml.
_NAMES = {"ccache", "gxx", "libhwy", "nlohmann_json", "tomlplusplus"}
_ONNX_NAMES = {"cli11", "libboost-headers", "libonnx", "libzip", "mimalloc", "onnxruntime-cpp"}
_OTHERS = ["_openmp_mutex * *_gnu", "patchelf", "sysroot_linux-64 2.34.*"]


def fetch(prefix: Path, with_onnx: bool = True) -> Path:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        sys.exit(
            "error: mezzo fetches its libraries for Linux on x86-64 only. Install those of "
            "environment.yml, and build with -Cbundle=false"
        )
    wanted = create_env.read(Path(__file__).parents[1] / "environment.yml")
    names = _NAMES | _ONNX_NAMES if with_onnx else _NAMES
    specs = [s for s in wanted["dependencies"] if isinstance(s, str) and s.split()[0] in names]
    try:
        asyncio.run(create_env.install(wanted["channels"], specs + _OTHERS, prefix))
    except Exception as error:  # The solver's errors have no base class of their own.
        sys.exit(
            f"error: mezzo could not fetch its compiler and libraries ({error}). The build needs "
            "to reach conda-forge; or install those of environment.yml, and pass -Cbundle=false"
        )
    return prefix


def run(prefix: Path, tool: str, *arguments: str | Path, cwd: Path | None = None) -> str:
    """What one of the toolchain's programs prints."""
    program = prefix / "bin" / tool
    if not program.exists():
        program = prefix / "bin" / f"x86_64-conda-linux-gnu-{tool}"
    command = [program, *arguments]
    return subprocess.run(command, cwd=cwd, check=True, text=True, stdout=subprocess.PIPE).stdout


def licences(prefix: Path, files: set[str]) -> Iterator[tuple[str, str, Path]]:
    """Of each package that has one of `files`: its name, its licence's, and the folder of texts."""
    for path in sorted(prefix.glob("conda-meta/*.json")):
        record = json.loads(path.read_text())
        if files.intersection(record["files"]):
            texts = Path(record["extracted_package_dir"], "info/licenses")
            yield f"{record['name']}-{record['version']}", record["license"], texts
