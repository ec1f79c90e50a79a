"""Puts the libraries that a wheel loads into it, under names that no other package has."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import cxx_supplement
import toolchain

# The oldest system whose glibc and libstdc++ the result runs on, as in Ubuntu 22.04.
PLATFORM = "manylinux_2_35_x86_64"

_SYSTEM = ("ld-linux-x86-64", "libc", "libdl", "libgcc_s", "libm", "libpthread", "librt")
# torch has loaded these before mezzo's training code is, and its threads must be the ones used.
_TORCH = ("libc10", "libgomp", "libtorch", "libtorch_cpu", "libtorch_python")
# One header of each library that is compiled in. They need credit as the others do.
_HEADERS = (
    "CLI/CLI.hpp",
    "boost/graph/adjacency_list.hpp",
    "nlohmann/json.hpp",
    "onnxruntime/core/session/onnxruntime_c_api.h",
    "toml++/toml.h",
)


def _stem(name: str) -> str:
    return name.partition(".so")[0]


def _private(name: str) -> str:
    return name.replace(".so", "-mezzo.so", 1)


def _is_binary(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _to_bundle(binary: Path, prefix: Path) -> list[str]:
    needed = toolchain.run(prefix, "patchelf", "--print-needed", binary).split()
    provided = (*_SYSTEM, "libstdc++", *(_TORCH if "torch" in binary.name else ()))
    return [n for n in needed if _stem(n) not in provided and not n.startswith("libmezzo_")]


def _copy_libraries(own: list[Path], prefix: Path, folder: Path) -> dict[str, Path]:
    """The copies, by their usual names."""
    copies: dict[str, Path] = {}
    waiting = [name for path in own for name in _to_bundle(path, prefix)]
    while waiting:
        name = waiting.pop()
        if name not in copies:
            copies[name] = Path(shutil.copyfile(prefix / "lib" / name, folder / _private(name)))
            waiting += _to_bundle(copies[name], prefix)
    return copies


def _relink(binary: Path, prefix: Path, rpath: str) -> None:
    renames = {name: _private(name) for name in _to_bundle(binary, prefix)}
    renames["libstdc++.so.6"] = cxx_supplement.NAME
    arguments = [word for pair in renames.items() for word in ("--replace-needed", *pair)]
    toolchain.run(prefix, "patchelf", *arguments, binary)
    # Unlike a RUNPATH, an RPATH comes before LD_LIBRARY_PATH.
    toolchain.run(prefix, "patchelf", "--force-rpath", "--set-rpath", rpath, binary)


def _own_rpath(binary: Path, prefix: Path) -> str:
    """The build's entries for the package's folder, and nothing of the machine that built it."""
    entries = toolchain.run(prefix, "patchelf", "--print-rpath", binary).strip().split(":")
    places = ["", "/libs", *(["/../torch/lib"] if "torch" in binary.name else [])]
    return ":".join(e + place for e in entries if e.startswith("$ORIGIN") for place in places)


def _give_credit(libraries: list[str], prefix: Path, folder: Path) -> None:
    files = {f"lib/{name}" for name in (*libraries, "libstdc++.so.6")}
    lines = []
    for package, licence, texts in toolchain.licences(
        prefix, files | {f"include/{header}" for header in _HEADERS}
    ):
        lines.append(f"{package}: {licence}\n")
        if texts.is_dir():
            shutil.copytree(texts, folder / package)
    (folder / "README").write_text("Built in or bundled, from conda-forge:\n\n" + "".join(lines))


def _bundle(tree: Path, prefix: Path) -> None:
    own = [path for path in sorted(tree.rglob("*")) if _is_binary(path)]
    folder = tree / "mezzo/libs"
    folder.mkdir()
    copies = _copy_libraries(own, prefix, folder)
    for copy in copies.values():
        toolchain.run(prefix, "strip", "--strip-unneeded", copy)
    cxx_supplement.build([*own, *copies.values()], prefix, folder)
    for binary in own:
        _relink(binary, prefix, _own_rpath(binary, prefix))
    for copy in copies.values():
        toolchain.run(prefix, "patchelf", "--set-soname", copy.name, copy)
        _relink(copy, prefix, "$ORIGIN")
    _give_credit(list(copies), prefix, folder / "licences")


def _wheel(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "wheel", *arguments], check=True)


def _replace(file: Path, pattern: str, text: str) -> None:
    file.write_text(re.sub(pattern, text, file.read_text(), flags=re.MULTILINE))


def finish_wheel(bare: Path, prefix: Path, destination: Path, torch: str | None) -> str:
    """Returns the name of the new wheel in `destination`. `torch` is a minor version."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        _wheel("unpack", bare, "--dest", folder)
        (tree,) = folder.iterdir()
        _bundle(tree, prefix)
        (info,) = tree.glob("*.dist-info")
        _replace(info / "WHEEL", "-linux_x86_64$", f"-{PLATFORM}")
        if torch:
            _replace(info / "METADATA", r"(?<=^Requires-Dist: torch)>=[\d.]+", f"=={torch}.*")
        _wheel(
            "pack", tree, "--dest-dir", folder, *(["--build", f"0torch{torch}"] if torch else [])
        )
        (wheel,) = folder.glob("*.whl")
        shutil.move(wheel, destination / wheel.name)
    return wheel.name
