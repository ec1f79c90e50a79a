"""Creates or updates a conda environment from an environment.yml, with no conda tool installed.

Usage: python3 scripts/create_env.py environment.yml PREFIX

The solver, py-rattler, is installed into a temporary folder that is gone afterwards.
"""

import asyncio
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

BOOTSTRAP_PACKAGES = ("py-rattler>=0.20,<0.31", "pyyaml>=6")


def import_from_pypi(folder: str) -> None:
    """Makes the bootstrap packages importable, leaving this Python's own packages alone."""
    pip = [sys.executable, "-m", "pip"]
    if subprocess.run([*pip, "--version"], capture_output=True, check=False).returncode != 0:
        if subprocess.run([sys.executable, "-m", "venv", f"{folder}/venv"], check=False).returncode:
            sys.exit(f"error: {sys.executable} has neither pip nor venv; install python3-pip")
        pip = [f"{folder}/venv/bin/python", "-m", "pip"]
    install = [*pip, "install", "--quiet", "--target", f"{folder}/packages", *BOOTSTRAP_PACKAGES]
    if subprocess.run(install, check=False).returncode != 0:
        sys.exit("error: could not install py-rattler; the first run needs to reach PyPI")
    sys.path.insert(0, f"{folder}/packages")


async def create(description: Path, prefix: Path) -> None:
    rattler = importlib.import_module("rattler")
    wanted = importlib.import_module("yaml").safe_load(description.read_text())
    records = await rattler.solve(
        wanted["channels"],
        wanted["dependencies"],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    print(f"Installing {len(records)} packages into {prefix}", flush=True)
    await rattler.install(records, prefix.resolve(), show_progress=sys.stderr.isatty())


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        import_from_pypi(folder)
        asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2])))


if __name__ == "__main__":
    main()
