"""A GPT script for torch.amp, run by `python` and by `python -m mezzo.amp`, in turns.

The baseline is the script's autocast on a CPU with bf16 arithmetic, and its fp32 on one without.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.common import machine
from benchmarks.common.turns import TUNED_MALLOC, speedup

SCRIPT = Path(__file__).parents[2] / "tests/fixtures/amp_scripts/gpt.py"
SIZES = {"width": 512, "layers": 4, "vocabulary": 16384, "length": 128, "batch": 4, "dropout": 0.1}
WARM_UP = 2


def seconds(launcher, dtype, steps, tuned=False):
    options = SIZES | {"dtype": dtype, "steps": WARM_UP + steps, "rate": 3e-4}
    command = [sys.executable, *launcher, SCRIPT, "--fused"]
    command += [f"--{name}={value}" for name, value in options.items()]
    settings = os.environ | {"GLIBC_TUNABLES": TUNED_MALLOC if tuned else ""}
    done = subprocess.run(command, env=settings, capture_output=True, check=True)
    return statistics.median(json.loads(done.stdout)["seconds"][WARM_UP:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4, help="that are timed in each run")
    arguments = parser.parse_args()
    own = "bf16" if machine.is_native() else "fp32"
    runs = {
        f"python, {own}": ([], own, arguments.steps),
        f"python, {own}, tuned": ([], own, arguments.steps, True),
        "mezzo.amp, bf16": (["-m", "mezzo.amp"], "bf16", arguments.steps),
        "mezzo.amp, fp16": (["-m", "mezzo.amp"], "fp16", arguments.steps),
    }
    times = {name: [] for name in runs}
    for _ in range(arguments.rounds):
        for name, run in runs.items():
            times[name].append(seconds(*run))
    stock, tuned, *_ = times.values()
    print(machine.describe())
    print(f"{'':<22}{'ms':>7}{'x stock':>9}{'x tuned':>9}")
    for name, own_times in times.items():
        print(
            f"{name:<22}{statistics.median(own_times) * 1e3:7.0f}"
            f"{speedup(own_times, stock):9.2f}{speedup(own_times, tuned):9.2f}"
        )


if __name__ == "__main__":
    main()
