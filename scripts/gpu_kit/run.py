"""Installs mezzo into a scratch folder, and tests and times it on this machine in 9 minutes.

Start it with the Python that has torch. README.md describes the stages.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import processes
import stages

KIT = Path(__file__).resolve().parent
INSTALL_SECONDS = 120
NO_GPU = "No GPU was found, so every stage runs on the CPU, and no CUDA code runs."
# The kernel test says this, and exits with 0.
NO_KERNEL_RAN = "nothing ran"
PROBE = """
import platform, torch
from mezzo import initialize
print(f"Python {platform.python_version()}, torch {torch.__version__}")
print(f"cuda: {torch.cuda.get_device_name()}" if torch.cuda.is_available() else "cpu")
"""


class Summary:
    """Each line goes to the terminal and the file at once, in case the kit itself is stopped."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "summary.txt"
        self._path.write_text("")

    def add(self, text: str) -> None:
        print(text, flush=True)
        with self._path.open("a") as file:
            print(text, file=file)


class SetupError(Exception):
    pass


def variables_for(scratch: Path) -> dict[str, str]:
    return os.environ | {
        "PYTHONPATH": str(scratch / "packages"),
        "PYTHONUNBUFFERED": "1",
        # A machine's other plugins may warn, which the tests take for an error.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "HYPOTHESIS_STORAGE_DIRECTORY": str(scratch / "hypothesis"),
        "OMP_WAIT_POLICY": "passive",
        "TMPDIR": str(scratch),
        # Six models compile at once.
        "TORCHINDUCTOR_COMPILE_THREADS": "4",
    }


def output_of(command: list[str], scratch: Path, deadline: float, failure: str) -> str:
    log = scratch / "setup.log"
    (ending,) = processes.run_together({log: command}, deadline, scratch, variables_for(scratch))
    if ending.status != 0:
        raise SetupError(f"{log.read_text()}\nerror: {failure}")
    return log.read_text()


def install(scratch: Path, deadline: float, summary: Summary) -> str:
    """Returns the device."""
    wheels = sorted(KIT.glob("wheels/*.whl"))
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-cache-dir"]
    cure = (
        "start the kit with the Python and the torch that the name of mezzo's wheel shows, or "
        "build it again with KIT_PYTHON and KIT_TORCH"
    )
    command = [*pip, f"--target={scratch}/packages", *map(str, wheels)]
    output_of(command, scratch, deadline, f"pip could not install the kit's wheels; {cure}")
    probe = [sys.executable, "-c", PROBE]
    found = output_of(probe, scratch, deadline, f"mezzo does not load; {cure}").splitlines()
    device = next(line for line in reversed(found) if line.startswith(("cpu", "cuda: ")))
    summary.add("\n".join(line for line in found if line != "cpu"))
    return device.partition(":")[0]


def result_of(ending: processes.Ending, device: str) -> str:
    if ending.status != 0:
        return "TIMED OUT" if ending.status is None else "FAILED"
    if NO_KERNEL_RAN in ending.log.read_text(errors="replace"):
        return "no GPU" if device == "cpu" else "FAILED"
    return "passed"


def run_wave(
    wave: stages.Wave, start: float, device: str, folder: Path, scratch: Path, summary: Summary
) -> bool:
    commands = {folder / f"{stage.name}.log": stage.command for stage in wave.stages}
    passed = True
    for end in processes.run_together(commands, start + wave.deadline, KIT, variables_for(scratch)):
        result = result_of(end, device)
        passed &= result in ("passed", "no GPU")
        last_line = end.log.read_text(errors="replace").strip().rpartition("\n")[2]
        note = " ".join(last_line.strip("= ").split())[:100]
        summary.add(f"{end.log.stem:<13}{device:<8}{result:<11}{end.seconds:7.0f}  {note}")
    return passed


def run_stages(arguments: argparse.Namespace, scratch: Path, summary: Summary) -> bool:
    start = time.monotonic()
    device = install(scratch, start + INSTALL_SECONDS, summary)
    if device == "cpu":
        if arguments.require_gpu:
            raise SetupError("error: torch sees no GPU; leave out --require-gpu to run on the CPU")
        summary.add(NO_GPU)
    summary.add(f"\n{'stage':<13}{'device':<8}{'result':<11}{'seconds':>7}  last line of its log")
    waves = stages.select(device, arguments.stage)
    passed = [run_wave(wave, start, device, arguments.folder, scratch, summary) for wave in waves]
    for stage in (stage for wave in waves for stage in wave.stages if stage.is_benchmark):
        log = arguments.folder / f"{stage.name}.log"
        summary.add(f"\n{log.name}:\n{log.read_text(errors='replace').rstrip()[-3000:]}")
    verdict = "No stage failed" if all(passed) else "Some stages FAILED"
    place = "the GPU" if device == "cuda" else "the CPU, with no GPU"
    summary.add(f"\n{verdict} on {place}, in {time.monotonic() - start:.0f} seconds.")
    return all(passed)


def parse_arguments() -> argparse.Namespace:
    names = [stage.name for wave in stages.waves("cuda") for stage in wave.stages]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the logs and summary.txt")
    parser.add_argument("--stage", action="append", choices=names, help="only this; may repeat")
    parser.add_argument("--require-gpu", action="store_true", help="stop if there is none")
    arguments = parser.parse_args()
    arguments.folder = arguments.folder.resolve()
    try:
        arguments.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder for the logs: {error}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    summary = Summary(arguments.folder)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: the kit was stopped"))
    # A shell's `&` has it ignored, which the stages would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="mezzo-", ignore_cleanup_errors=True) as scratch:
        try:
            return 0 if run_stages(arguments, Path(scratch), summary) else 1
        except SetupError as error:
            summary.add(str(error))
            return 1


if __name__ == "__main__":
    sys.exit(main())
