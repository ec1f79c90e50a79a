"""One training run, the same but for its recipe."""

import contextlib
import dataclasses
import math
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import mezzo
from mezzo.demo._gpt import Corpus, Gpt

LEARNING_RATE = 2e-3
MAX_GRAD_NORM = 1.0
# A run that cannot finish in time still gets this long, for a figure of its speed.
SECONDS_FOR_A_SLOW_RUN = 15
# Memory is read after this many steps, so that a run that is cut short compares with the others.
STEPS_FOR_MEMORY = 5


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Under mezzo if it has a level; otherwise plain PyTorch at its best."""

    name: str
    opt_level: str | None = None
    dtype: str = "bf16"
    weights: torch.dtype = torch.float32
    region: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    state_dtype: str | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    losses: list[float]
    seconds_per_step: float
    held_out_loss: float | None  # None if the run was cut short.
    peak_bytes: int


class Trainer:
    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        self._recipe = recipe
        self.model = model.to(recipe.weights)
        self.optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
        if recipe.opt_level is not None:
            mezzo.initialize(
                model,
                self.optimizer,
                opt_level=recipe.opt_level,
                dtype=recipe.dtype,
                max_grad_norm=MAX_GRAD_NORM,
                state_dtype=recipe.state_dtype,
            )

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        with self._recipe.region():
            loss: torch.Tensor = self.model(batch)
        return loss

    def step(self, batch: torch.Tensor) -> float:
        loss = self.loss(batch)
        if self._recipe.opt_level is None:
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        else:
            with mezzo.scale_loss(loss, self.optimizer) as scaled:
                scaled.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


class Run:
    """Trains some steps at a time, so that several runs can take turns."""

    def __init__(self, recipe: Recipe, text: bytes, steps: int, seed: int = 0) -> None:
        self._name, self._steps = recipe.name, steps
        self._corpus, self._generator = Corpus(text), torch.Generator().manual_seed(seed)
        # Loads the libraries' code, which should not count as this run's memory.
        Trainer(recipe, Gpt(width=24, layers=1)).step(self._corpus.held_out(1)[0])
        self._baseline, self._peak = reset_peak_memory(), 0
        torch.manual_seed(seed)
        self._trainer = Trainer(recipe, Gpt())
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._trainer.optimizer, lambda step: _share(step, steps)
        )
        self._losses: list[float] = []
        self._times: list[float] = []

    def advance(self, until: int, seconds_per_step: float = math.inf) -> float:
        """Stops early if its steps are clearly slower than that. Returns their mean time."""
        while len(self._losses) < until and not _hopeless(self._times, seconds_per_step):
            start = time.perf_counter()
            self._losses.append(self._trainer.step(self._corpus.batch(self._generator)))
            self._times.append(time.perf_counter() - start)
            self._schedule.step()
            if len(self._losses) <= STEPS_FOR_MEMORY:
                self._peak = peak_memory() - self._baseline
        return statistics.fmean(self._times)

    @torch.no_grad()
    def result(self) -> Result:
        held_out = None
        if len(self._losses) == self._steps:
            batches = self._corpus.held_out()
            held_out = statistics.fmean(self._trainer.loss(batch).item() for batch in batches)
        seconds = statistics.median(self._times)
        return Result(self._name, self._losses, seconds, held_out, self._peak)


def _share(step: int, steps: int) -> float:
    """Of the learning rate: a linear warm-up under a cosine."""
    return min(1.0, 15 * (step + 1) / steps) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def _hopeless(times: list[float], seconds_per_step: float) -> bool:
    return sum(times) > SECONDS_FOR_A_SLOW_RUN and statistics.fmean(times) > seconds_per_step


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def reset_peak_memory() -> int:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()
