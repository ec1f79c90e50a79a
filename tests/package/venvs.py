"""Plain virtual environments, as users have them."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import create_env

REPOSITORY = Path(__file__).parents[2]
GIT_URL = f"git+{REPOSITORY.as_uri()}"
MODEL = REPOSITORY / "examples/small_cnn.onnx"


def attempt(*command, **options):
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False, **options
    )


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout[-8000:]
    return result.stdout


def clone(folder):
    """Of the last commit, which is also what pip takes from a git URL."""
    run("git", "clone", "--quiet", REPOSITORY, folder)
    return folder


def from_conda_forge(spec, prefix):
    asyncio.run(create_env.install(["conda-forge"], [spec], prefix))
    return prefix


class Venv:
    def __init__(self, folder, *requirements, python=sys.executable):
        run(python, "-m", "venv", folder)
        self.folder = folder
        hidden = ("LD_LIBRARY_PATH", "PYTHONPATH", "CMAKE_PREFIX_PATH")
        self.variables = {key: value for key, value in os.environ.items() if key not in hidden}
        self.variables["PATH"] = f"{folder}/bin:{os.environ['PATH']}"
        self.pip("install", "--upgrade", *requirements)

    def attempt(self, *command):
        return attempt(*command, env=self.variables, cwd=self.folder)

    def run(self, *command):
        return run(*command, env=self.variables, cwd=self.folder)

    def pip(self, *arguments):
        return self.run("python", "-m", "pip", *arguments)

    def python(self, code):
        return self.run("python", "-c", code)

    def install_mezzo(self, source, *options):
        self.pip("install", "--force-reinstall", "--no-cache-dir", *options, source)
        return self
