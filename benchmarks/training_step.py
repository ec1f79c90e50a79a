"""A whole training step with AdamW and clipping: time and peak memory against the peer.

The peer is torch.autocast on a CPU with bf16 arithmetic, and fp32 on one without. Each recipe
lives in its own process, and they take turns step by step.
"""

import argparse
import multiprocessing
import statistics
import time
import warnings

import torch

import machine
import mezzo
from mezzo.demo._training import peak_memory, reset_peak_memory
from models import MODELS

WARM_UP = 3
# OpenMP's threads spin for 200 ms after their work, and would slow the next process down.
PAUSE = 0.25


def peer_step(model, batch, autocast):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return True

    return step


def mezzo_step(model, batch, dtype):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    mezzo.initialize(model, optimizer, opt_level="O2", dtype=dtype, max_grad_norm=1.0)

    def step():
        loss = model(**batch).loss
        with mezzo.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        optimizer.zero_grad()
        return not mezzo.stats(optimizer).skipped

    return step


RECIPES = {
    "fp32": (peer_step, False),
    "autocast": (peer_step, True),
    "O2 bf16": (mezzo_step, "bf16"),
    "O2 fp16": (mezzo_step, "fp16"),
}


def serve(pipe, model_name, recipe):
    warnings.filterwarnings("ignore", "PyTorch has no fast")
    baseline = reset_peak_memory()
    torch.manual_seed(0)
    make_step, argument = RECIPES[recipe]
    step = make_step(*MODELS[model_name](), argument)
    while pipe.recv():
        taken = False
        while not taken:  # A skipped step does less work, and must not count.
            start = time.perf_counter()
            taken = step()
        pipe.send((time.perf_counter() - start, peak_memory() - baseline))


def measure(model_name, recipes, rounds):
    context = multiprocessing.get_context("spawn")
    pipes, times, peaks = {}, {recipe: [] for recipe in recipes}, {}
    for recipe in recipes:
        pipes[recipe], far_end = context.Pipe()
        context.Process(target=serve, args=(far_end, model_name, recipe), daemon=True).start()
        far_end.close()
    for _ in range(WARM_UP + rounds):
        for recipe, pipe in pipes.items():
            time.sleep(PAUSE)
            pipe.send(True)
            seconds, peaks[recipe] = pipe.recv()
            times[recipe].append(seconds)
    for pipe in pipes.values():
        pipe.send(False)
    for process in context.active_children():
        process.join()
    return {recipe: values[WARM_UP:] for recipe, values in times.items()}, peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    peer = "autocast" if machine.is_native() else "fp32"
    recipes = [recipe for recipe in RECIPES if recipe != "autocast" or recipe == peer]
    print(machine.describe())
    print(f"Medians of {arguments.rounds} interleaved steps; memory is resident, beyond imports.")
    print(f"{'':<20}{'ms':>8}{'/ fp32':>8}{'/ peer':>8}{'peak MiB':>10}{'/ peer':>8}")
    for model_name in arguments.models:
        times, peaks = measure(model_name, recipes, arguments.rounds)
        for recipe in recipes:
            to_fp32, to_peer = (
                statistics.median(a / b for a, b in zip(times[recipe], times[other], strict=True))
                for other in ("fp32", peer)
            )
            print(
                f"{model_name:<10}{recipe:<10}{statistics.median(times[recipe]) * 1e3:8.0f}"
                f"{to_fp32:8.2f}{to_peer:8.2f}{peaks[recipe] / 2**20:10.0f}"
                f"{peaks[recipe] / peaks[peer]:8.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
