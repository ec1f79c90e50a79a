"""The processor, for benchmarks that must not import torch."""

import re
import subprocess
import tempfile
from pathlib import Path


def has_bf16():
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def name():
    info = Path("/proc/cpuinfo").read_text()

    def field(key):
        found = re.search(rf"^{key}\s*: (.*)$", info, re.MULTILINE)
        return found[1] if found else "unknown"

    return f"{field('model name')} (family {field('cpu family')}, model {field('model')})"


def peak():
    """The operations a second of all cores, as `peak.cc` measures them."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "peak"
        source = Path(__file__).with_name("peak.cc")
        subprocess.run(
            ["g++", "-std=c++20", "-O2", "-march=native", source, "-o", program], check=True
        )
        return float(subprocess.check_output(program)) * 1e9
