"""Builds the folder that checks mezzo on a GPU machine with no network. Run by `make gpu-kit`."""

import argparse
import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import create_env

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / "build/gpu-kit"
TOOLS = ROOT / "build/gpu-kit-tools"
# Where the wheel's build leaves its compiler and its objects.
WHEEL_BUILD = ROOT / "build/wheel"
MOST_MIB = 55
COPIED = ("benchmarks", "docs", "policies", "tests/fixtures", "tests/python")
# Pure Python that the tests need, and that a machine with pytest may lack.
TEST_TOOLS = ("execnet", "expecttest", "pytest-xdist")


def run(*command: str | Path, failure: str) -> None:
    settings = {"PIP_ROOT_USER_ACTION": "ignore", "CCACHE_BASEDIR": str(ROOT)}
    if subprocess.run(command, cwd=ROOT, env=os.environ | settings, check=False).returncode != 0:
        sys.exit(f"error: {failure}")


def fetch_python(version: str) -> Path:
    prefix = TOOLS / "python"
    with tempfile.TemporaryDirectory() as folder:
        create_env.import_from_pypi(folder)
        channels = create_env.read(ROOT / "environment.yml")["channels"]
        try:
            asyncio.run(create_env.install(channels, [f"python {version}.*", "pip"], prefix))
        except Exception as error:  # The solver's errors have no base class of their own.
            sys.exit(
                f"error: could not fetch Python {version} from conda-forge ({error}); KIT_PYTHON "
                "is a version such as 3.12"
            )
    return prefix / "bin/python"


def add_wheels(python: Path, torch: str, folder: Path) -> None:
    """The build reads torch's headers and libraries, and needs none of torch's own needs."""
    pip = (python, "-m", "pip", "--quiet")
    run(
        *(*pip, "install", "--no-deps", "--no-compile", f"torch=={torch}"),
        failure=f"could not fetch torch {torch}; KIT_TORCH is a version such as 2.11.0",
    )
    settings = ("-Connx=false", "-Ccmake.define.MEZZO_CUDA=ON", "-Ccmake.define.MEZZO_TORCH=ON")
    print("Building mezzo. The first build takes several minutes.", flush=True)
    wheel = (*pip, "wheel", "--no-deps", "--wheel-dir", folder)
    run(*wheel, *settings, ".", failure="could not build mezzo's wheel")
    run(*wheel, *TEST_TOOLS, failure=f"could not fetch {', '.join(TEST_TOOLS)}")


def add_kernel_test(arguments: list[str], program: Path) -> None:
    """It holds the very machine code of the wheel, and runs wherever the wheel does."""
    kernels = sorted((WHEEL_BUILD / "objects/src/kernels/cuda").rglob("*.cu.o"))
    host = (
        f"-ccbin={WHEEL_BUILD}/toolchain/bin/g++",
        "-Xcompiler=-static-libstdc++,-static-libgcc",
    )
    run(
        "nvcc", *host, *arguments, *kernels, "-o", program, failure="could not link the kernel test"
    )


def add_sources(kit: Path) -> None:
    caches = shutil.ignore_patterns("__pycache__", ".*")
    for name in COPIED:
        shutil.copytree(ROOT / name, kit / name, ignore=caches)
    shutil.copytree(ROOT / "scripts/gpu_kit", kit, ignore=caches, dirs_exist_ok=True)
    shutil.copy(ROOT / "pyproject.toml", kit)
    shutil.copy(ROOT / "docs/gpu-kit.md", kit / "README.md")


def require_small(kit: Path) -> float:
    """Returns its size in MiB."""
    sizes = {path: path.stat().st_size / 2**20 for path in kit.rglob("*") if path.is_file()}
    total = sum(sizes.values())
    if total > MOST_MIB:
        largest = max(sizes, key=sizes.__getitem__)
        sys.exit(
            f"error: the kit would have {total:.0f} MiB, but may have {MOST_MIB}; shrink or remove "
            f"{largest.relative_to(kit)}, which has {sizes[largest]:.0f}"
        )
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="a minor version")
    parser.add_argument("--torch", required=True, help="a version on PyPI")
    parser.add_argument("kernel_test", nargs="+", help="nvcc's flags and the test's sources")
    arguments = parser.parse_args()
    kit = TOOLS / "unfinished"
    for stale in (kit, KIT):
        shutil.rmtree(stale, ignore_errors=True)
    add_sources(kit)
    add_wheels(fetch_python(arguments.python), arguments.torch, kit / "wheels")
    add_kernel_test(arguments.kernel_test, kit / "kernel_test")
    size = require_small(kit)
    shutil.move(kit, KIT)
    print(f"{KIT} has {size:.0f} MiB. On the GPU machine: python run.py FOLDER")


if __name__ == "__main__":
    main()
