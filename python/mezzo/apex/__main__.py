"""Runs a script or a module in which `import apex` gives `mezzo.apex`."""

import argparse
import importlib.util
import os
import runpy
import sys
from pathlib import Path

from mezzo import apex


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m mezzo.apex",
        usage="%(prog)s [-m] SCRIPT [ARGUMENT ...]",
        description=__doc__,
    )
    parser.add_argument("-m", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.command:
        parser.error("name the script to run")
    script = options.command[0]
    if options.m and importlib.util.find_spec(script.partition(".")[0]) is None:
        parser.error(f"there is no module {script!r}")
    if not options.m and not Path(script).exists():
        parser.error(f"there is no file {script!r}; for a module, put -m before its name")

    sys.argv = options.command
    if not options.m and not sys.flags.safe_path:
        sys.path[0] = str(Path(script).resolve().parent)
    apex.install()
    # For the workers that a launcher such as torch.distributed.run starts.
    paths = [apex._ON_PATH, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if options.m:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
