"""Runs clang-tidy on every source file in a build's compilation database, on all cores.

Usage: python scripts/clang_tidy.py BUILD_FOLDER [FILE...]
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def compiler_includes(compiler: str) -> list[str]:
    """clang-tidy has to read the standard library that the build used, not the system's."""
    command = [compiler, "-xc++", "-E", "-v", os.devnull]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    listing = report.split("#include <...> search starts here:")[1].split("End of search list")[0]
    folders = [folder.strip() for folder in listing.splitlines() if folder.strip()]
    # The compiler's own intrinsics are of no use to another compiler.
    return [
        folder
        for folder in folders
        if not (Path(folder) / "stddef.h").exists() and not folder.endswith("include-fixed")
    ]


def flags_by_file(build: Path) -> dict[Path, list[str]]:
    entries = json.loads((build / "compile_commands.json").read_text())
    compiler = next(word for word in entries[0]["command"].split() if word.endswith("++"))
    common = [
        "-nostdlibinc",
        "-fno-openmp",
        "-Wno-unused-command-line-argument",  # GCC's own.
        # With its usual budget the analyzer spends half of CI's lint time inside std::format.
        *("-Xclang", "-analyzer-config", "-Xclang", "max-nodes=20000"),
        *(f"-idirafter{folder}" for folder in compiler_includes(compiler)),
    ]
    found = {}
    for entry in entries:
        words, source = shlex.split(entry["command"]), Path(entry["file"])
        # A .cu file only launches what the tests on the host include.
        if source.suffix == ".cc" and not source.is_relative_to(build):
            found[source] = words[words.index(compiler) + 1 : words.index("-o")] + common
    return found


def precompile_headers(flags: dict[Path, list[str]], folder: Path) -> None:
    """Clang cannot read the headers that the build has precompiled, so it makes its own."""
    users = [file for file in flags if "-include" in flags[file]]
    for file in users:
        index = flags[file].index("-include")
        _, header = flags[file][index : index + 2]
        del flags[file][index : index + 2]
        compiled = folder / f"{Path(header).parent.name}.pch"  # The folder names the target.
        if not compiled.exists():
            command = ["clang-22", "-xc++-header", "-fpch-instantiate-templates", "-o", compiled]
            common = [flag for flag in flags[file] if not flag.startswith("-DMEZZO")]
            subprocess.run([*command, header, *common, "-w"], check=True)
        flags[file] += ["-include-pch", str(compiled)]


def is_clean(file: Path, flags: list[str]) -> bool:
    command = ["clang-tidy", "--quiet", file, "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def main() -> None:
    flags = flags_by_file(Path(sys.argv[1]).resolve())
    if chosen := [Path(name).resolve() for name in sys.argv[2:]]:
        if unknown := [str(file) for file in chosen if file not in flags]:
            sys.exit(f"the build does not compile {', '.join(unknown)}")
        flags = {file: flags[file] for file in chosen}
    with tempfile.TemporaryDirectory() as folder:
        precompile_headers(flags, Path(folder))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            clean = list(pool.map(is_clean, flags, flags.values()))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} files are clean")
    sys.exit(0 if all(clean) else 1)


if __name__ == "__main__":
    main()
