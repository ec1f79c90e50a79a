"""The processor, for benchmarks that must not import torch."""

import re
from pathlib import Path


def has_bf16():
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def name():
    info = Path("/proc/cpuinfo").read_text()

    def field(key):
        found = re.search(rf"^{key}\s*: (.*)$", info, re.MULTILINE)
        return found[1] if found else "unknown"

    return f"{field('model name')} (family {field('cpu family')}, model {field('model')})"
