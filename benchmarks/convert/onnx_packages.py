"""Packages from PyPI that stay under build/, so that they cannot disturb the environment."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2] / "build" / "packages"


def _install(python, *arguments):
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
    subprocess.run([*pip, *arguments], stdout=sys.stderr, check=True)


def unpacked(name, version):
    """A folder with one package's files, without its dependencies."""
    folder = ROOT / f"{name}-{version}"
    if not folder.exists():
        ROOT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=ROOT) as scratch:
            target = Path(scratch) / name
            _install(sys.executable, "--no-deps", "--target", target, f"{name}=={version}")
            target.rename(folder)
    return folder


def venv_python(name, version, dependencies):
    """The Python of a venv with one package, and these in place of the dependencies it declares.

    The venv also sees the environment's packages, so that large ones are not installed twice.
    """
    folder = ROOT / f"{name}-{version}-venv"
    python, complete = folder / "bin" / "python", folder / "complete"
    if not complete.exists():
        venv.create(folder, system_site_packages=True, clear=True, symlinks=True)
        _install(python, *dependencies)
        _install(python, "--no-deps", f"{name}=={version}")
        complete.touch()
    return python
