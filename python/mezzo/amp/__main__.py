"""Runs a script that is written for torch.amp, or for fp32, on mezzo."""

import argparse
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

from mezzo import _build
from mezzo.amp._options import Options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m mezzo.amp",
        usage="%(prog)s [OPTION ...] [-m] SCRIPT [ARGUMENT ...]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument("--policy", metavar="FILE", help="says which ops run in which type")
    parser.add_argument(
        "--dtype",
        metavar="TYPE",
        help="bf16 or fp16, in place of the script's own type, and also if it has none",
    )
    parser.add_argument(
        "--diagnose",
        metavar="REPORT",
        help="an HTML file for the diagnosis of the first batch that loss scaling cannot cure",
    )
    parser.add_argument("-m", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _require_script(command: list[str], is_module: bool) -> None:
    if not command:
        raise ValueError("name the script to run")
    script = command[0]
    if is_module and importlib.util.find_spec(script.partition(".")[0]) is None:
        raise ValueError(f"there is no module {script!r}")
    if not is_module and not Path(script).exists():
        raise ValueError(f"there is no file {script!r}; for a module, put -m before its name")


def _require_installable() -> None:
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError(
            "Python's flags -E, -I and -S keep mezzo out of the script; leave them out, or call "
            "mezzo.amp.install() in it"
        )
    if importlib.util.find_spec("torch") is None:
        raise ValueError("training with mezzo needs PyTorch: pip install torch")
    _build.require_torch(importlib.metadata.version("torch"))


def _flags_of_python() -> list[str]:
    """What came before `-m mezzo.amp`, as in `python -u -m mezzo.amp` or `python -um mezzo.amp`."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if not words or not words[-1].endswith("mezzo.amp"):
        return []
    with_m = words.pop().removesuffix("mezzo.amp") or words.pop()
    return words if with_m == "-m" else [*words, with_m.removesuffix("m")]


def main() -> None:
    parser = _parser()
    given = parser.parse_args()
    command = given.command[given.command[:1] == ["--"] :]
    try:
        _require_script(command, given.m)
        _require_installable()
        Options.inherited().changed(given.policy, given.dtype, given.diagnose).hand_down()
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
    # The script takes this process's place, and so has its own signals, status and tracebacks.
    os.execv(sys.executable, [sys.executable, *_flags_of_python(), *["-m"] * given.m, *command])


if __name__ == "__main__":
    main()
