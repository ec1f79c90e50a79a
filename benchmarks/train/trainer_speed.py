"""A step of fine-tuning distilgpt2 under each trainer: mezzo against the trainer's own modes.

A step is all that lies between two of the trainer's, with clipping and AdamW. Each mode has a
process of its own, and they take turns. "Tuned" is with glibc set to keep its memory.
"""

import argparse
import functools
import queue
import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch
import transformers as hf

import mezzo
from benchmarks.common import machine
from benchmarks.common.turns import Remote, speedup, started, take_turns
from benchmarks.train.trainer_loops import LOOPS, Job, quiet
from benchmarks.train.training_accuracy import DISTILGPT2

MODES = {
    "mezzo bf16": {"options": {}},
    "mezzo fp16": {"options": {"dtype": "fp16", "loss_scale": 1024}},
    "fp32": {},
    "tuned fp32": {},
    "bf16": {"own_bf16": True},
    "tuned bf16": {"own_bf16": True},
}
WARM_UP = 2


class Stepper:
    """Runs a trainer on a thread, and holds it after each step."""

    def __init__(self, mode, shape):
        quiet()
        self._mode, self._shape = mode, shape
        self._orders, self._times = queue.Queue(), queue.Queue()
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        try:
            while True:
                loop, steps = self._orders.get()
                self._train(loop, steps)
        except BaseException as error:
            self._times.put(error)

    def _train(self, loop, steps):
        def after_step():
            self._times.put(time.perf_counter() - self._start)
            self._orders.get()
            self._start = time.perf_counter()

        batch, length = self._shape
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_pretrained(DISTILGPT2, dtype=torch.float32)
        model.config.use_cache = False
        tokens = torch.randint(model.config.vocab_size, (steps * batch, length))
        # Lightning refuses to clip for a fused optimizer in its own 16-bit modes.
        fused = loop != "Lightning" or "own_bf16" not in MODES[self._mode]
        adamw = functools.partial(torch.optim.AdamW, fused=fused)
        with tempfile.TemporaryDirectory() as folder:
            job = Job(model, tokens, Path(folder), batch=batch, optimizer_type=adamw)
            vars(job).update(MODES[self._mode], after_step=after_step)
            self._start = time.perf_counter()
            optimizer = LOOPS[loop](job)
        if job.options is not None and mezzo.stats(optimizer).skipped_steps:
            raise RuntimeError("a step was skipped, and so did less work")
        self._times.put(None)

    def go(self, *order):
        """Starts a loop, takes its next step, or lets it end."""
        self._orders.put(order)
        if isinstance(result := self._times.get(), BaseException):
            raise result
        return result


def main():
    peers = ["tuned fp32", "bf16", "tuned bf16"] if machine.is_native() else ["fp32", "tuned fp32"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--dtype", choices=["bf16", "fp16"], default="bf16")
    parser.add_argument("--peers", nargs="+", choices=MODES, default=peers)
    parser.add_argument("--shape", nargs=2, type=int, default=[4, 128], metavar=("BATCH", "TOKENS"))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(machine.describe())
    print(f"{'':<12}{'mezzo, ms':>10}{''.join(f'{peer:>12}' for peer in arguments.peers)}")
    ours = f"mezzo {arguments.dtype}"
    modes = [ours, *arguments.peers]
    remotes = started({m: Remote(Stepper, m, arguments.shape, tuned="tuned" in m) for m in modes})
    for loop in arguments.trainers:
        take_turns(remotes, 1, "go", loop, WARM_UP + arguments.rounds)
        take_turns(remotes, WARM_UP - 1, "go")
        times = take_turns(remotes, arguments.rounds, "go")
        take_turns(remotes, 1, "go")
        ratios = "".join(f"{speedup(times[ours], times[p]):11.2f}x" for p in arguments.peers)
        print(f"{loop:<12}{statistics.median(times[ours]) * 1e3:10.0f}{ratios}", flush=True)
    for remote in remotes.values():
        remote.close()


if __name__ == "__main__":
    main()
