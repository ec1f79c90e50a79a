"""Inference under `initialize(model)`, against the faster of fp32 and `model.bfloat16()`."""

import argparse
import statistics
import time

import torch
import transformers as hf

import mezzo
from benchmarks.common import machine
from benchmarks.common.turns import Remote, speedup, started, take_turns
from benchmarks.train.models import ALL_MODELS, MODELS

PREPARE = {"fp32": lambda model: model, "bfloat16()": torch.nn.Module.bfloat16}
PREPARE["mezzo"] = mezzo.initialize
# A peer that is this many times slower in its first turn is not timed again.
HOPELESS = 5


class Runner:
    def __init__(self, model_name, recipe):
        hf.logging.set_verbosity_error()
        torch.manual_seed(0)
        model, self._make_batch = ALL_MODELS[model_name]()
        self._model = PREPARE[recipe](model.eval())
        self._floats = torch.bfloat16 if recipe == "bfloat16()" else torch.float32

    def tasks(self):
        generates = isinstance(self._model, hf.GenerationMixin)
        return ["batch", "one sample", *(["generate"] if generates else [])]

    @torch.inference_mode()
    def seconds(self, task):
        (inputs,) = (value for name, value in self._make_batch(1).items() if name != "labels")
        inputs = inputs.to(self._floats) if inputs.is_floating_point() else inputs
        start = time.perf_counter()
        if task == "generate":
            self._model.generate(
                inputs[:1, :16], min_new_tokens=32, max_new_tokens=32, use_cache=True
            )
        else:
            self._model(inputs if task == "batch" else inputs[:1])
        return time.perf_counter() - start


def measure(model, task, runners, rounds):
    first = {name: runner.call("seconds", task) for name, runner in runners.items()}
    close = {
        name: runner
        for name, runner in runners.items()
        if name == "mezzo" or first[name] < HOPELESS * min(first.values())
    }
    take_turns(close, 1, "seconds", task)
    times = take_turns(close, rounds, "seconds", task)
    medians = first | {name: statistics.median(values) for name, values in times.items()}
    peers = [name for name in times if name != "mezzo"]
    ratio = min(
        (speedup(times["mezzo"], times[name]) for name in peers),
        default=min(first["fp32"], first["bfloat16()"]) / medians["mezzo"],
    )
    cells = "".join(f"{seconds * 1e3:12.1f}" for seconds in medians.values())
    print(f"{model:<10}{task:<12}{cells}{ratio:10.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ALL_MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(machine.describe())
    print(f"Medians of {arguments.rounds} interleaved calls, in ms; `generate` makes 32 tokens.")
    print(f"{'':<22}{''.join(f'{name:>12}' for name in PREPARE)}{'x faster':>10}")
    for model in arguments.models:
        runners = started({name: Remote(Runner, model, name) for name in PREPARE})
        for task in runners["fp32"].call("tasks"):
            measure(model, task, runners, arguments.rounds)
        for runner in runners.values():
            runner.close()


if __name__ == "__main__":
    main()
