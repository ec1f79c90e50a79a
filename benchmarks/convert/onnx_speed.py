"""Conversion to fp16, file to file: time and peak memory against the peers.

Every conversion has its own process. mezzo's counts whole, and a peer's without Python's start and
the imports. A child inherits this process's peak memory, so this one imports nothing large.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from benchmarks.common import cpu
from benchmarks.convert import onnx_models
from benchmarks.convert.onnx_validity import USABLE, verdict

PEERS = ["onnxconverter-common", "onnxruntime"]
PEER_SETTINGS = [[], ["--no-inference"]]
NODES = [2_000, 20_000, 200_000]
MOST_NODES_FOR_PEERS = 20_000


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def script(name, *arguments):
    return [sys.executable, "-m", f"{__package__}.{name}", *arguments]


def run(converter, setting, source, output, timeout):
    """The cost, or None if a peer fails or runs out of time."""
    if converter == "mezzo":
        command = ["mezzo", "convert", source, "-o", output]
    else:
        command = script("onnx_peers", converter, source, output, *setting)
        command = ["timeout", str(timeout), *command]
    output.unlink(missing_ok=True)
    os.sync()  # Or this run pays for writing the last one's output.
    start = perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds, peak = perf_counter() - start, usage.ru_maxrss * 1024
    if converter == "mezzo":
        return Cost(seconds, peak) if status == 0 else sys.exit(f"mezzo fails on {source}")
    if status != 0:
        return None
    inside = json.loads(printed)
    return Cost(inside["seconds"], peak - inside["import_bytes"])


def fastest_settings(peers, source, output, timeout):
    """For each peer that has one, the fastest of the settings that give a valid model."""
    best = {}
    for peer in peers:
        trials = []
        for setting in PEER_SETTINGS:
            cost = run(peer, setting, source, output, timeout)
            if cost and verdict(peer, output) in USABLE:
                trials.append((cost, setting))
        if trials:
            best[peer] = min(trials)[1]
    return best


def measure(peers, source, output, arguments):
    """Each converter's median cost."""
    settings = {"mezzo": []} | fastest_settings(peers, source, output, arguments.timeout)
    costs = {converter: [] for converter in settings}
    for _ in range(arguments.rounds):
        for converter, setting in settings.items():
            if cost := run(converter, setting, source, output, arguments.timeout):
                costs[converter].append(cost)
    return {
        converter: Cost(*map(statistics.median, zip(*rounds, strict=True)))
        for converter, rounds in costs.items()
        if rounds
    }


def print_row(title, source, costs):
    size = source.stat().st_size
    cells = [f"{title}, {size / 1e6:.1f} MB"]
    for converter in ["mezzo", *PEERS]:
        cost = costs.get(converter)
        cells.append(f"{cost.seconds:.3f} s, {cost.peak_bytes / size:.2f}x" if cost else "-")
    peer = min((costs[peer].seconds for peer in PEERS if peer in costs), default=None)
    cells.append(f"{peer / costs['mezzo'].seconds:.1f}x" if peer else "-")
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--timeout", type=int, default=60, help="for one run of a peer, in seconds")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    peers = [] if arguments.no_peers else PEERS
    bert = onnx_models.folder("bert") / "model.onnx"
    print(cpu.name())
    print(f"Medians of {arguments.rounds} interleaved rounds: time, and peak memory / file size.")
    print(f"A dash means not run, no valid result, or more than {arguments.timeout} s.")
    print(f"\n| model | mezzo | {' | '.join(PEERS)} | speed against the faster peer |")
    print("|---|---|---|---|---|", flush=True)
    seconds = {}
    with tempfile.TemporaryDirectory(dir=onnx_models.ROOT) as scratch:
        output = Path(scratch) / "fp16.onnx"
        for nodes in NODES:
            source = Path(scratch) / f"{nodes}.onnx"
            subprocess.run(script("onnx_synthetic", str(nodes), source), check=True)
            rivals = peers if nodes <= MOST_NODES_FOR_PEERS else []
            costs = measure(rivals, source, output, arguments)
            seconds[nodes] = costs["mezzo"].seconds
            print_row(f"{nodes:,} nodes", source, costs)
        print_row("BERT-base", bert, measure(peers, bert, output, arguments))
    print()
    for few, many in pairwise(NODES):
        growth = seconds[many] / seconds[few]
        print(f"From {few:,} to {many:,} nodes, mezzo takes {growth:.1f} times as long.")


if __name__ == "__main__":
    main()
