"""Runs that take turns, so that each meets the same states of a noisy machine."""

import contextlib
import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

from tqdm import tqdm

from mezzo.demo._report import show_warnings_as_notes
from mezzo.demo._training import Recipe, Result, Run

STEPS_IN_A_TURN = 20
# OpenMP's threads spin this long after their work, and would slow the next run down.
SECONDS_BETWEEN_TURNS = 0.2
# A run that is this many times slower than the first is cut short.
PATIENCE = 2

_run: Run  # In each process of a pool, which makes each run's memory its own.


def _start(recipe: Recipe, text: bytes, steps: int) -> None:
    global _run
    show_warnings_as_notes()
    _run = Run(recipe, text, steps)


def _advance(until: int, seconds_per_step: float) -> float:
    time.sleep(SECONDS_BETWEEN_TURNS)
    return _run.advance(until, seconds_per_step)


def _result() -> Result:
    return _run.result()


def train_in_turns(recipes: list[Recipe], text: bytes, steps: int) -> list[Result]:
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, context, _start, (recipe, text, steps)))
            for recipe in recipes
        ]
        # The processes start with their first task, which would count as part of a turn.
        for started in [pool.submit(int) for pool in pools]:
            started.result()
        progress = stack.enter_context(tqdm(total=steps, unit="step"))
        for first in range(0, steps, STEPS_IN_A_TURN):
            until = min(first + STEPS_IN_A_TURN, steps)
            pace = pools[0].submit(_advance, until, math.inf).result()
            for pool in pools[1:]:
                pool.submit(_advance, until, PATIENCE * pace).result()
            progress.update(until - first)
        return [pool.submit(_result).result() for pool in pools]
