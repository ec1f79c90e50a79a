"""A whole training step under torch.compile: mezzo against the compiled peer, and against itself.

The peer is torch.autocast on a CPU with bf16 arithmetic, and fp32 on one without. It has glibc keep
its memory. Each recipe lives in its own process, and they take turns step by step.
"""

import argparse
import statistics

import torch

from benchmarks.common import machine
from benchmarks.common.turns import Remote, speedup, started, take_turns
from benchmarks.train.models import ALL_MODELS
from benchmarks.train.trainee import RECIPES, Trainee, make_step

MEZZO = [name for name, recipe in RECIPES.items() if recipe.opt_level]


class CompiledTrainee(Trainee):
    """One of mezzo's recipes, with the model in one graph."""

    def __init__(self, model_name, recipe):
        torch.manual_seed(0)
        model, self._make_batch = ALL_MODELS[model_name]()
        self._step = make_step(torch.compile(model, fullgraph=True, dynamic=False), recipe)


def measure(model, peer, recipe, scale, rounds):
    trainees = started(
        {
            peer: Remote(Trainee, model, RECIPES[peer], tuned=True),
            recipe: Remote(Trainee, model, RECIPES[recipe]),
            f"compiled {recipe}": Remote(CompiledTrainee, model, RECIPES[recipe]),
        }
    )
    take_turns(trainees, 2, "seconds", scale)
    times = take_turns(trainees, rounds, "seconds", scale)
    for name, trainee in trainees.items():
        trainee.close()
        print(
            f"{model:<10}{name:<20}{statistics.median(times[name]) * 1e3:7.0f}"
            f"{speedup(times[name], times[peer]):8.2f}{speedup(times[name], times[recipe]):9.2f}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ALL_MODELS, default=["BERT"])
    parser.add_argument("--recipe", choices=MEZZO, default="O2 bf16")
    parser.add_argument("--scale", type=int, default=1, help="of the batch")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    peer = "compiled autocast" if machine.is_native() else "compiled fp32"
    print(machine.describe())
    print(f"Medians of {arguments.rounds} interleaved steps. The peer is {peer}.")
    print(f"{'':<30}{'ms':>7}{'x peer':>8}{'x eager':>9}")
    for model in arguments.models:
        measure(model, peer, arguments.recipe, arguments.scale, arguments.rounds)


if __name__ == "__main__":
    main()
