"""bf16 with mezzo's provider against the fp32 model in ONNX Runtime and in OpenVINO.

Each has a process of its own and its default threads and optimisations, and they take turns.
OpenVINO gets fixed shapes where the case has them, and picks bf16 itself on a CPU that has it.
A decoder's time is for one token. Memory is what the model adds to a process that has imported its
runtime, with the peak in brackets. The error is that of the worst output, relative in the L2 norm.
"""

import argparse
import statistics
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from benchmarks.common.turns import Remote, speedup, started, take_turns
from benchmarks.deploy.provider_cases import CASES, NEW_TOKENS
from benchmarks.deploy.provider_runtimes import converted, describe, import_runtime, load, megabytes

TURN_SECONDS = 0.3
COLUMNS = [
    *["case", "file, MB", "fp32, ms", "mezzo to fp32", "mezzo to OpenVINO"],
    *["MB: fp32", "mezzo", "OpenVINO", "mezzo's error"],
]


class Subject:
    def __init__(self, kind, path, name):
        self.case = CASES[name]
        self.feed = self.case.feed()
        import_runtime(kind)
        self.before = megabytes()
        shapes = {key: value.shape for key, value in self.feed.items()}
        self.run = load(kind, path, None if self.case.decodes else shapes)
        # ONNX Runtime plans its memory after the first run, and allocates it in the second.
        for _ in range(2):
            self.outputs = self.run(self.feed)

    def _timed(self, feed):
        start = perf_counter()
        self.outputs = self.run(feed)
        return perf_counter() - start

    def _decode(self):
        self.outputs = self.run(self.feed)
        return [self._timed(self.case.next_feed(self.outputs)) for _ in range(NEW_TOKENS)]

    def _repeat(self):
        times, end = [], perf_counter() + TURN_SECONDS
        while perf_counter() < end:
            times.append(self._timed(self.feed))
        # The first run wakes the threads and fills the caches, which matters only to short runs.
        return times[1:] or times

    def turn(self):
        """Seconds for a run, or for a token."""
        return statistics.fmean(self._decode() if self.case.decodes else self._repeat())

    def finish(self):
        """The memory in MB, its peak, and the last run's outputs."""
        return megabytes() - self.before, megabytes("VmHWM") - self.before, self.outputs


@dataclass
class Result:
    times: list
    resident: float
    peak: float
    outputs: list


def measure(name, rounds):
    """A result for each runtime."""
    original = CASES[name].path()
    with converted(original) as narrow:
        paths = {"fp32": original, "mezzo": narrow, "openvino": original}
        remotes = started({kind: Remote(Subject, kind, path, name) for kind, path in paths.items()})
        times = take_turns(remotes, rounds, "turn")
        results = {kind: Result(times[kind], *remotes[kind].call("finish")) for kind in remotes}
        for remote in remotes.values():
            remote.close()
    return results


def describe_error(actual, expected):
    pairs = list(zip(actual, expected, strict=True))
    # Rounding can change a duration that a voice predicts, and with it the waveform's length.
    if any(ours.shape != theirs.shape for ours, theirs in pairs):
        return "another shape"
    errors = [np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in pairs]
    return f"{np.max(errors):.1e}"


def print_row(cells):
    padding = [""] * (len(COLUMNS) - len(cells))
    print(f"| {' | '.join([*cells, *padding])} |", flush=True)


def compare(name, rounds):
    """Prints the case's row, and returns mezzo's speed to fp32 and to OpenVINO."""
    results = measure(name, rounds)
    fp32, mezzo = results["fp32"], results["mezzo"]
    speeds = [speedup(mezzo.times, results[peer].times) for peer in ("fp32", "openvino")]
    size = sum(file.stat().st_size for file in CASES[name].path().parent.glob("model.onnx*"))
    milliseconds = float(f"{statistics.median(fp32.times) * 1e3:.3g}")
    cells = [name, f"{size / 1e6:.1f}", f"{milliseconds:g}", *(f"{speed:.2f}x" for speed in speeds)]
    cells += [f"{result.resident:.0f} ({result.peak:.0f})" for result in results.values()]
    print_row([*cells, describe_error(mezzo.outputs, fp32.outputs)])
    return speeds


def main():
    known = {*CASES, *(case.model for case in CASES.values())}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(sorted(known))}")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    chosen = set(arguments.models) or known
    if unknown := chosen - known:
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    print(describe("onnxruntime", "openvino"), end="\n\n")
    print_row(COLUMNS)
    print("|---" * len(COLUMNS) + "|")
    names = [name for name, case in CASES.items() if chosen & {name, case.model}]
    speeds = [compare(name, arguments.rounds) for name in names]
    means = [f"{statistics.geometric_mean(column):.2f}x" for column in zip(*speeds, strict=True)]
    print_row(["geometric mean", "", "", *means])


if __name__ == "__main__":
    main()
