"""Bytes per parameter with AdamW, gradients included, as the allocators count them."""

import ctypes
import gc
import itertools
import warnings

import torch
from torch import nn

import mezzo
from benchmarks.common import machine
from mezzo._extension import native

LEVELS = ("O0", "O1", "O2", "O3")
_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS.split()]


def allocated():
    """Sees memory wherever it is kept, also out of Python's sight."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    info = mallinfo()
    return info.uordblks + info.hblkhd + native.allocator_bytes_in_use()


def measure(opt_level, dtype, micro_batches=1, width=2048, state_dtype=None):
    """At the fullest moment between ops: after backward, in a step that is not the first."""

    def train():
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
        optimizer = torch.optim.AdamW(model.parameters())
        mezzo.initialize(
            model, optimizer, opt_level=opt_level, dtype=dtype, state_dtype=state_dtype
        )
        for _ in range(2):
            optimizer.step()
            optimizer.zero_grad()
            for _ in range(micro_batches):
                with mezzo.scale_loss(model(torch.ones(1, width)).mean(), optimizer) as scaled:
                    scaled.backward()
        assert mezzo.stats(optimizer).skipped_steps == 0
        return model, optimizer

    train()  # The libraries make their own buffers on first use.
    before = allocated()
    model, _optimizer = train()
    return (allocated() - before) / sum(weight.numel() for weight in model.parameters())


def main():
    warnings.filterwarnings("ignore", "PyTorch has no fast")
    print(machine.describe())
    print(f"{'':<14}{'one batch':>12}{'micro-batches':>16}")
    for state_dtype, levels in {None: LEVELS, "bf16": ["O2"], "int8": LEVELS[1:]}.items():
        for opt_level, dtype in itertools.product(levels, ("bf16", "fp16")):
            single, summed = (measure(opt_level, dtype, n, state_dtype=state_dtype) for n in (1, 2))
            name = f"{opt_level} {dtype} {state_dtype or ''}"
            print(f"{name:<14}{single:12.2f}{summed:16.2f}", flush=True)


if __name__ == "__main__":
    main()
