"""Counts what the drop-in does, and says so in two lines when the process ends."""

import contextlib
import dataclasses
import multiprocessing
import multiprocessing.util
import os
import sys

import torch
from torch import distributed

from mezzo._casting.ambient import ambient
from mezzo._core import Dtype


@dataclasses.dataclass
class Tally:
    types: set[Dtype] = dataclasses.field(default_factory=set)
    steps: int = 0
    fused: int = 0
    skipped: int = 0
    skipped_on_gpus: dict[torch.device, torch.Tensor] = dataclasses.field(default_factory=dict)
    scale: float | torch.Tensor | None = None
    has_policy: bool = False
    has_own_regions: bool = False  # Whether `--dtype` has turned mixed precision on.
    diagnosis: str = ""
    rank: int = 0
    process: int = 0  # That which will speak. A forked one starts anew.

    def note_region(self, dtype: Dtype) -> None:
        self.types.add(dtype)
        self._speak_at_exit()

    def note_step(self, skipped: bool, clip: torch.Tensor | None, fused: bool) -> None:
        """On a GPU, only `clip` may know yet whether the step was skipped."""
        self._speak_at_exit()
        self.steps += 1
        self.fused += fused
        self.skipped += skipped
        if clip is not None:
            before = self.skipped_on_gpus.get(clip.device, 0)
            self.skipped_on_gpus[clip.device] = (clip < 0).long() + before

    def _speak_at_exit(self) -> None:
        if distributed.is_available() and distributed.is_initialized():
            self.rank = distributed.get_rank()
        if self.process == os.getpid() or ambient.policy is None:
            return
        self.process = os.getpid()
        self.steps = self.fused = self.skipped = 0
        self.skipped_on_gpus = {}
        # Unlike `atexit`, it also runs in a process that multiprocessing has forked.
        multiprocessing.util.Finalize(None, self._speak, exitpriority=0)

    def _speak(self) -> None:
        is_helper = multiprocessing.parent_process() is not None and self.steps == 0
        if self.rank == 0 and not is_helper:
            # The script may have closed the stream, or left its GPU broken.
            with contextlib.suppress(OSError, RuntimeError, ValueError):
                sys.stderr.write(f"mezzo: {self._work()}.\nmezzo: {self._skips()}.\n")

    def _work(self) -> str:
        if self.types:
            names = " and ".join(sorted(dtype.name for dtype in self.types))
            casts = f"computed in {names} by {'your' if self.has_policy else 'the built-in'} policy"
            if self.has_own_regions and ambient.has_autocast:
                casts += ", but only in the script's own autocast blocks from the first of those on"
        elif ambient.dtype is None:
            casts = "computed nothing in 16 bits, which --dtype bf16 would turn on"
        else:
            casts = "computed nothing in 16 bits, since no module with fp32 weights was called"
        return f"{casts}, with the fused update in {self.fused} of {self.steps} steps"

    def _skips(self) -> str:
        skipped = self.skipped + sum(map(int, self.skipped_on_gpus.values()))
        scale = "" if self.scale is None else f", and ended at the loss scale {float(self.scale):g}"
        return f"skipped {skipped} of {self.steps} steps{scale}{self.diagnosis}"


tally = Tally()
