"""`find_package(mezzo)` outside the checkout. Run by `make check-package`."""

import shutil

import pytest

import toolchain
from venvs import MODEL, REPOSITORY, Venv, clone


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = clone(tmp_path_factory.mktemp("cmake") / "source")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def libraries(source):
    """Where a wheel's build has them, so that the compiler's cache serves both."""
    return toolchain.fetch(source / "build/wheel/toolchain")


@pytest.fixture(scope="module")
def build(source, libraries, tmp_path_factory):
    tools = Venv(tmp_path_factory.mktemp("tools"), "cmake", "ninja")
    tools.variables["CCACHE_BASEDIR"] = str(source)

    def build(project, folder, *options, prefix="", target="all"):
        tools.run(
            *("cmake", "-S", project, "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"),
            f"-DCMAKE_CXX_COMPILER={libraries}/bin/g++",
            f"-DCMAKE_CXX_COMPILER_LAUNCHER={libraries}/bin/ccache",
            f"-DCMAKE_PREFIX_PATH={prefix};{libraries}",
            *options,
        )
        tools.run("cmake", "--build", folder, "--target", target)
        return tools

    return build


def check_example(build, prefix, folder):
    tools = build(REPOSITORY / "examples", folder, prefix=prefix)
    tools.run(folder / "run_in_bf16", MODEL, folder / "small.onnx")


def test_the_example_builds_against_an_installed_prefix(source, build, tmp_path):
    prefix, objects = tmp_path / "prefix", source / "build/wheel/objects"
    options = "-DMEZZO_TORCH=OFF", f"-DCMAKE_INSTALL_PREFIX={prefix}"
    tools = build(source, objects, *options, target="install")
    shutil.rmtree(objects)
    tools.run(prefix / "bin/mezzo", "convert", MODEL, "-o", tmp_path / "half.onnx")
    check_example(build, prefix, tmp_path / "example")


def test_the_examples_build_against_a_wheel(venv_with, wheel_for, build, tmp_path):
    venv = venv_with("2.13").install_mezzo(wheel_for("2.13"))
    check_example(build, venv.python("import mezzo; print(mezzo.__path__[0])").strip(), tmp_path)
    venv.run(tmp_path / "train_classifier")
