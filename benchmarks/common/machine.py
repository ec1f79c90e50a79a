"""What every figure was measured on."""

import torch

from benchmarks.common import cpu
from mezzo import _core
from mezzo._extension import native


def is_native():
    """Whether the CPU has bf16 arithmetic that PyTorch uses."""
    return not native.widens(_core.Dtype.bf16)


def describe():
    return (
        f"{cpu.name()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{'native' if is_native() else 'plain'} CPU, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )
