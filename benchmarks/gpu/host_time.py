"""The host's time for a training step, which bounds many steps on a GPU, against torch.autocast.

The models are so narrow that their arithmetic takes next to no time.
"""

import argparse
import importlib
import statistics
import sys
import time
import warnings
from pathlib import Path

PHASES = ("forward", "backward", "step")


def time_phases(trainee):
    start = time.perf_counter()
    loss = trainee.forward()
    after_forward = time.perf_counter()
    trainee.backward(loss)
    after_backward = time.perf_counter()
    trainee.update()
    return (
        after_forward - start,
        after_backward - after_forward,
        time.perf_counter() - after_backward,
    )


def count_launches(trainee, simulator):
    counts = []
    for micro_batches in (1, 4):
        trainee.step(micro_batches)
        with simulator.log() as log:
            trainee.step(micro_batches)
        counts.append(f"{len(log.launches):,}")
    return " / ".join(counts)


def compare(name, trainees, rounds, simulator):
    times = {label: [] for label in trainees}
    for _ in range(3 + rounds):
        for label, trainee in trainees.items():
            times[label].append(time_phases(trainee))
    for label, trainee in trainees.items():
        cells = []
        for phase in range(len(PHASES)):
            ours, theirs = ([row[phase] for row in times[who][3:]] for who in (label, "autocast"))
            share = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
            cells.append(f"{1e3 * statistics.median(ours):.1f} ({share:.2f})")
        launches = count_launches(trainee, simulator) if simulator else ""
        print(f"| {name} | {label} | {' | '.join(cells)} | {launches} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["simulated", "cuda", "cpu"], default="simulated")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--models", nargs="*")
    arguments = parser.parse_args()
    simulator = None
    if arguments.device == "simulated":  # It has to be there before torch is.
        sys.path.append(str(Path(__file__).parents[2] / "tests/simulator"))
        simulator = importlib.import_module("simulated_cuda")
    torch, machine, models = map(
        importlib.import_module,
        ("torch", "benchmarks.common.machine", "benchmarks.gpu.narrow_models"),
    )
    warnings.filterwarnings("ignore", "PyTorch has no fast")
    torch.set_num_threads(1)
    device = "cpu" if arguments.device == "cpu" else "cuda"
    print(
        f"{machine.describe()}; on {'the CPU' if device == 'cpu' else torch.cuda.get_device_name()}"
    )
    print("Milliseconds in bf16, with the ratio to autocast's in brackets.\n")
    print(f"| model | under | {' | '.join(PHASES)} | launches, 1 / 4 micro-batches |")
    print("|---" * 6 + "|")
    for name in arguments.models or models.MODELS:
        with torch.device(device):
            trainees = {"autocast": models.UnderAutocast(name, "bf16")}
            trainees |= {level: models.UnderMezzo(name, "bf16", level) for level in ("O1", "O2")}
        compare(name, trainees, arguments.rounds, simulator)


if __name__ == "__main__":
    main()
