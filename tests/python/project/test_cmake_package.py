"""`find_package(mezzo)`, with the installed Python package as the prefix."""

import subprocess
import sys

import pytest

import mezzo
from toys import REPOSITORY

EXAMPLES = REPOSITORY / "examples"
PACKAGE = mezzo.__path__[0]


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.returncode, " ".join((result.stdout + result.stderr).split())


def configure(source, build, *options):
    prefixes = f"-DCMAKE_PREFIX_PATH={PACKAGE};{sys.prefix}"
    return run("cmake", "-S", source, "-B", build, "-G", "Ninja", prefixes, *options)


def project(folder, request):
    (folder / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.28)\nproject(user CXX)\nfind_package(mezzo {request})\n"
    )
    return folder


def test_an_example_builds_alone_and_runs(tmp_path):
    status, output = configure(EXAMPLES, tmp_path)
    assert status == 0, output
    status, output = run("cmake", "--build", tmp_path, "--target", "run_in_bf16")
    assert status == 0, output
    status, output = run(tmp_path / "run_in_bf16", EXAMPLES / "small_cnn.onnx", tmp_path / "b.onnx")
    assert status == 0, output


def test_conversion_needs_no_libtorch(tmp_path):
    source = project(tmp_path, "0.1 REQUIRED COMPONENTS tune")
    status, output = configure(source, tmp_path / "build", "-DCMAKE_DISABLE_FIND_PACKAGE_Torch=ON")
    assert status == 0, output


@pytest.mark.parametrize(
    ("component", "cure"),
    [("torch", "on CMAKE_PREFIX_PATH"), ("onnx", "The components are core, torch")],
)
def test_a_component_that_cannot_be_had_is_refused_with_the_cure(component, cure, tmp_path):
    source = project(tmp_path, f"REQUIRED COMPONENTS {component}")
    status, output = configure(source, tmp_path / "build", "-DCMAKE_DISABLE_FIND_PACKAGE_Torch=ON")
    assert status != 0
    assert cure in output
