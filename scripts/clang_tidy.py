"""Runs clang-tidy on every source file in a build's compilation database, on all cores.

Usage: python scripts/clang_tidy.py BUILD_FOLDER [FILE...]
"""

import json
import os
import subprocess
import sys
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


def main() -> None:
    build = Path(sys.argv[1]).resolve()
    entries = json.loads((build / "compile_commands.json").read_text())
    files = sys.argv[2:] or [
        e["file"] for e in entries if not Path(e["file"]).is_relative_to(build)
    ]
    compiler = next(word for word in entries[0]["command"].split() if word.endswith("++"))
    flags = [
        "-nostdlibinc",
        "-fno-openmp",
        # With its usual budget the analyzer spends half of CI's lint time inside std::format.
        *("-Xclang", "-analyzer-config", "-Xclang", "max-nodes=20000"),
        *(f"-idirafter{f}" for f in compiler_includes(compiler)),
    ]
    command = ["clang-tidy", "--quiet", f"-p={build}", *(f"--extra-arg={flag}" for flag in flags)]

    def check(file: str) -> bool:
        result = subprocess.run([*command, file], capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout + result.stderr, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(check, files))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} files are clean")
    sys.exit(0 if all(clean) else 1)


if __name__ == "__main__":
    main()
