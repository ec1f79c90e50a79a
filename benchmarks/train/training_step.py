"""A whole training step: time and peak memory against the peer, in one table.

The peer is torch.autocast on a CPU with bf16 arithmetic, and fp32 on one without. A tuned peer has
glibc keep its memory. A compiled one is tuned too, and so is the one for images that has its
channels last (NHWC). Each recipe lives in its own process, and they take turns step by step.
"""

import argparse
import dataclasses
import statistics

from benchmarks.common import cpu, machine
from benchmarks.common.turns import Remote, speedup, started, take_turns
from benchmarks.train import chart
from benchmarks.train.models import ALL_MODELS, MODELS
from benchmarks.train.trainee import RECIPES, Trainee, count_operations, has_images

MEZZO = ["O1 bf16", "O2 bf16", "O3 bf16", "O2 fp16"]
NATIVE_PEERS = ["fp32", "autocast", "tuned autocast", "NHWC autocast", "compiled autocast"]
PLAIN_PEERS = ["fp32", "tuned fp32"]
HEADER = (
    f"{'':<10}{'batch':<7}{'':<18}{'ms':>7}{'x fp32':>8}{'x stock':>8}{'x tuned':>8}{'GEMM':>6}"
    f"{'peak':>6}{'MiB':>7}{'/ stock':>8}"
)


@dataclasses.dataclass(frozen=True)
class Ratios:
    """Speeds, of which more is better, and then memory."""

    to_fp32: float
    to_stock: float
    to_tuned: float  # To the fastest of the tuned peers.
    memory: float

    def cells(self, middle=""):
        speeds = f"{self.to_fp32:8.2f}{self.to_stock:8.2f}{self.to_tuned:8.2f}"
        return f"{speeds}{middle:>19}{self.memory:8.2f}"


def start(model, recipes):
    return started(
        {name: Remote(Trainee, model, RECIPES[name], tuned=RECIPES[name].tuned) for name in recipes}
    )


def measure(model, scale, trainees, rounds, peer, peak):
    """Prints one row for each recipe, and returns their ratios."""
    take_turns(trainees, 1, "seconds", scale)
    shares = take_turns(trainees, 1, "product_share", scale)
    times = take_turns(trainees, rounds, "seconds", scale)
    peaks = {name: trainee.call("peak_memory") for name, trainee in trainees.items()}
    tuned = [name for name in trainees if RECIPES[name].tuned]
    best = min(tuned, key=lambda name: statistics.median(times[name]))
    ratios = {}
    least_seconds = count_operations(model, scale) / peak
    for name in trainees:
        speeds = (speedup(times[name], times[other]) for other in ("fp32", peer, best))
        ratios[name] = Ratios(*speeds, peaks[name] / peaks[peer])
        seconds = statistics.median(times[name])
        middle = f"{shares[name][0]:6.0%}{least_seconds / seconds:6.0%}{peaks[name] / 2**20:7.0f}"
        label = f"{model:<10}{f'{scale}x':<7}{name:<18}"
        print(f"{label}{seconds * 1e3:7.0f}{ratios[name].cells(middle)}", flush=True)
    return ratios


def print_means(results):
    for name in (name for name in results[0] if all(name in ratios for ratios in results)):
        columns = zip(*(dataclasses.astuple(ratios[name]) for ratios in results), strict=True)
        means = Ratios(*map(statistics.geometric_mean, columns))
        print(f"{'geometric mean':<17}{name:<25}{means.cells()}")


def time_one_small_autocast_step(model="BERT", scale=0.25):
    trainees = start(model, ["fp32", "autocast"])
    trainees["fp32"].call("seconds", scale)
    fp32, autocast = (trainee.call("seconds", scale) for trainee in trainees.values())
    label = f"{model:<10}{f'{scale}x':<7}{'autocast, once':<18}"
    print(f"{label}{autocast * 1e3:7.0f}{fp32 / autocast:8.2f}")
    for trainee in trainees.values():
        trainee.close()


def main():
    native = machine.is_native()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ALL_MODELS, default=list(MODELS))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, help="beside the peers")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled peer")
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 4], help="of the batch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", metavar="PNG", help="also draw the table")
    arguments = parser.parse_args()
    recipes = [*(NATIVE_PEERS if native else PLAIN_PEERS), *(arguments.recipes or MEZZO)]
    recipes = [name for name in recipes if not (arguments.no_compile and RECIPES[name].compiled)]
    peak = cpu.peak()
    peer = "autocast" if native else "fp32"
    print(machine.describe())
    print(f"Medians of {arguments.rounds} interleaved steps. The stock peer is {peer}.")
    print("Memory is the peak that is resident, beyond imports.")
    print(f"GEMM is the time in products, and peak the share of {peak / 1e9:.0f} GFLOP/s.")
    print(HEADER)
    results = {}
    for model in arguments.models:
        trainees = start(
            model,
            dict.fromkeys(
                name for name in recipes if has_images(model) or not RECIPES[name].channels_last
            ),
        )
        for scale in sorted(arguments.scales):  # A process's peak only rises.
            results[model, scale] = measure(model, scale, trainees, arguments.rounds, peer, peak)
        for trainee in trainees.values():
            trainee.close()
    print_means(list(results.values()))
    if arguments.chart:
        chart.draw(results, peer, f"A training step. {machine.describe()}", arguments.chart)
    if not native and not arguments.recipes:
        time_one_small_autocast_step()


if __name__ == "__main__":
    main()
