"""What every figure was measured on."""

import re
from pathlib import Path

import torch

from mezzo import _core
from mezzo._extension import native


def is_native():
    """Whether the CPU has bf16 arithmetic that PyTorch uses."""
    return not native.widens(_core.Dtype.bf16)


def describe():
    info = Path("/proc/cpuinfo").read_text()

    def field(name):
        found = re.search(rf"^{name}\s*: (.*)$", info, re.MULTILINE)
        return found[1] if found else "unknown"

    return (
        f"{field('model name')} (family {field('cpu family')}, model {field('model')}), "
        f"{torch.backends.cpu.get_cpu_capability()}, {'native' if is_native() else 'plain'} CPU, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )
