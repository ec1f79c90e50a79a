"""Creates or updates a conda environment from an environment.yml, with no conda tool installed.

Usage: python3 scripts/create_env.py environment.yml PREFIX

The solver, py-rattler, is installed into a temporary folder that is gone afterwards.
"""

import asyncio
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

BOOTSTRAP_PACKAGES = ("py-rattler>=0.20,<0.31", "pyyaml>=6")


def pip_install(python: str | Path, *arguments: str) -> None:
    command = [python, "-m", "pip", "install", "--quiet", *arguments]
    quiet_as_root = os.environ | {"PIP_ROOT_USER_ACTION": "ignore"}
    if subprocess.run(command, env=quiet_as_root, check=False).returncode != 0:
        sys.exit("error: pip could not install a package; the first run needs to reach PyPI")


def import_from_pypi(folder: str) -> None:
    """Makes the bootstrap packages importable, leaving this Python's own packages alone."""
    python = sys.executable
    if importlib.util.find_spec("pip") is None:
        if subprocess.run([python, "-m", "venv", f"{folder}/venv"], check=False).returncode != 0:
            sys.exit(f"error: {python} has neither pip nor venv; install python3-pip")
        python = f"{folder}/venv/bin/python"
    pip_install(python, "--target", f"{folder}/packages", *BOOTSTRAP_PACKAGES)
    sys.path.insert(0, f"{folder}/packages")


def read(description: Path) -> dict[str, Any]:
    return importlib.import_module("yaml").safe_load(description.read_text())


async def install(channels: list[str], specs: list[str], prefix: Path) -> None:
    rattler = importlib.import_module("rattler")
    records = await rattler.solve(channels, specs, virtual_packages=rattler.VirtualPackage.detect())
    print(f"Installing {len(records)} packages into {prefix}", flush=True)
    await rattler.install(records, prefix.resolve(), show_progress=sys.stderr.isatty())


def create(description: Path, prefix: Path) -> None:
    wanted = read(description)
    specs = [entry for entry in wanted["dependencies"] if isinstance(entry, str)]
    asyncio.run(install(wanted["channels"], specs, prefix))
    for entry in wanted["dependencies"]:
        if isinstance(entry, dict):
            pip_install(prefix / "bin" / "python", *entry["pip"])


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        import_from_pypi(folder)
        create(Path(sys.argv[1]), Path(sys.argv[2]))


if __name__ == "__main__":
    main()
