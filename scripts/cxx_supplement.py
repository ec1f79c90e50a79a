"""Lets code from a new GCC run on an older system's libstdc++.

A process must have one libstdc++, and whichever package is imported first loads the system's. So a
wheel cannot bring its own. Its binaries link a small library instead, which loads the system's and
adds the few functions that GCC 12's lacks, taken from the compiler's static libstdc++.
"""

import re
import sys
import tempfile
from pathlib import Path

import toolchain

NAME = "libstdc++-supplement-mezzo.so"

# The newest versions of symbols in GCC 12's libraries and in glibc 2.35.
_NEWEST = {"GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13), "GCC": (12, 0, 0), "GLIBC": (2, 35)}
_LIBSTDCXX = ("GLIBCXX_", "CXXABI_")

# Since GCC 13, <iostream> leaves it to the library to set up std::cout, and only names this symbol.
_STREAMS = "_ZSt21ios_base_library_initv"
# The static library's version needs its internals.
_TERMINATE = "__cxa_call_terminate"
_SOURCE = f"""
#include <cxxabi.h>
#include <ios>
static const std::ios_base::Init streams;
extern "C" void {_STREAMS}() {{}}
extern "C" void {_TERMINATE}(void* exception) noexcept {{
  if (exception) abi::__cxa_begin_catch(exception);
  std::terminate();
}}
"""


def _imports(binary: Path, prefix: Path) -> set[tuple[str, str]]:
    """Each versioned symbol and its version. A program defines those that it copies, as cout."""
    table = toolchain.run(prefix, "readelf", "--dyn-syms", "--wide", binary)
    return set(re.findall(r" (\w+)@([\w.]+) \(\d+\)$", table, re.MULTILINE))


def _is_too_new(version: str) -> bool:
    family, _, numbers = version.partition("_")
    if family not in _NEWEST or not re.fullmatch(r"[\d.]+", numbers):
        return False
    return tuple(map(int, numbers.split("."))) > _NEWEST[family]


def _objects_defining(symbols: set[str], prefix: Path, folder: Path) -> list[str]:
    archive = toolchain.run(prefix, "g++", "-print-file-name=libstdc++.a").strip()
    table = toolchain.run(prefix, "nm", "--defined-only", "--print-file-name", "--quiet", archive)
    definitions = re.findall(r":([^:]+\.o):\w+ [TW] (\w+)$", table, re.MULTILINE)
    homes = {symbol: member for member, symbol in definitions}
    if lacking := symbols - homes.keys():
        sys.exit(f"error: libstdc++.a lacks {sorted(lacking)}; pin gxx in environment.yml")
    members = sorted({homes[symbol] for symbol in symbols})
    if members:
        toolchain.run(prefix, "ar", "x", archive, *members, cwd=folder)
    return members


def _version_script(imports: set[tuple[str, str]]) -> str:
    """The loader wants every version defined here, but takes a symbol from wherever it is."""
    nodes = ["MEZZO { local: *; };"]
    for version in sorted({version for _, version in imports}):
        own = sorted(name for name, v in imports if v == version and _is_too_new(version))
        nodes.append(f"{version} {{ {''.join(f'{name}; ' for name in own)}}};")
    return "\n".join(nodes)


def build(binaries: list[Path], prefix: Path, destination: Path) -> None:
    imports = {pair for binary in binaries for pair in _imports(binary, prefix)}
    cxx = {(name, version) for name, version in imports if version.startswith(_LIBSTDCXX)}
    lacking = {name for name, version in cxx if _is_too_new(version)} - {_STREAMS, _TERMINATE}
    library = destination / NAME
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "own.cc").write_text(_SOURCE)
        (folder / "versions").write_text(_version_script(cxx))
        inputs = ["own.cc", *_objects_defining(lacking, prefix, folder)]
        link = f"-Wl,--version-script=versions,--gc-sections,--no-undefined,-soname={NAME}"
        arguments = ["-shared", "-fPIC", "-O2", "-s", link, *inputs, "-o", library]
        toolchain.run(prefix, "g++", *arguments, cwd=folder)
    toolchain.run(prefix, "patchelf", "--remove-rpath", library)
    left = (imports - cxx) | _imports(library, prefix)
    if unmet := sorted(f"{name}@{version}" for name, version in left if _is_too_new(version)):
        sys.exit(f"error: older systems lack {unmet}; pin what needs them in environment.yml")
