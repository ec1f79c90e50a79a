"""Runs commands side by side, each into its own log, and stops them at a deadline."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

# An interrupted pytest gets this long to print the failures that it has found.
GRACE_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class Ending:
    log: Path
    status: int | None  # None if the deadline came first.
    seconds: float


def _signal_all(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


@contextlib.contextmanager
def _running(
    command: Sequence[str], log: Path, folder: Path, variables: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Nothing that the command starts outlives this, and so none of it keeps a GPU's memory."""
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            process_group=0,
        )
    try:
        yield process
    finally:
        _signal_all(process, signal.SIGKILL)
        process.wait()


def _as_they_end(
    running: dict[Path, subprocess.Popen[bytes]], deadline: float
) -> Iterator[tuple[Path, int]]:
    """Takes each out of `running`."""
    while running and time.monotonic() < deadline:
        time.sleep(0.1)
        for log in [log for log, process in running.items() if process.poll() is not None]:
            yield log, running.pop(log).returncode


def run_together(
    commands: Mapping[Path, Sequence[str]],
    deadline: float,
    folder: Path,
    variables: Mapping[str, str],
) -> Iterator[Ending]:
    """`commands` are keyed by their logs. `deadline` is on the monotonic clock."""
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        running = {
            log: stack.enter_context(_running(command, log, folder, variables))
            for log, command in commands.items()
        }
        for log, status in _as_they_end(running, deadline - GRACE_SECONDS):
            yield Ending(log, status, time.monotonic() - start)
        for process in running.values():
            _signal_all(process, signal.SIGINT)
        late = [log for log, _ in _as_they_end(running, deadline)]
    for log in (*late, *running):
        yield Ending(log, None, time.monotonic() - start)
