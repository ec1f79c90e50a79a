"""How long `mezzo verify` takes as a graph with open dimensions grows, and how long a search."""

import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import onnx

from benchmarks.common import cpu
from benchmarks.convert import onnx_models
from benchmarks.convert.onnx_synthetic import transformer

NODES = [2_500, 5_000, 10_000, 20_000]
SEARCHES = {
    "generic, L2 within 1%": ["--tolerance=0.01"],
    "webgpu, spectral within 1%": ["--target=webgpu", "--metric=spectral:0.01"],
}


def timed(*arguments):
    """The seconds, and what the command printed."""
    start = perf_counter()
    done = subprocess.run(["mezzo", *arguments], capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(done.stderr)
    return perf_counter() - start, done.stdout


def with_unnamed_sizes(model):
    for port in [*model.graph.input, *model.graph.output]:
        for size in port.type.tensor_type.shape.dim:
            size.ClearField("dim_param")
    return model


def main():
    print(cpu.name())
    with tempfile.TemporaryDirectory() as scratch:
        original, converted = Path(scratch, "fp32.onnx"), Path(scratch, "fp16.onnx")
        for nodes in NODES:
            onnx.save(with_unnamed_sizes(transformer(nodes)), original)
            timed("convert", original, "-o", converted)
            seconds, _ = timed("verify", original, converted)
            print(f"verify, {nodes:,} nodes: {seconds:.1f} s", flush=True)
        voice = onnx_models.folder("piper")
        for title, options in SEARCHES.items():
            files = [voice / "model.onnx", "-o", converted, "--data", voice / "data"]
            seconds, summary = timed("convert", *files, *options)
            print(f"\nThe search on a piper voice, {title}: {seconds:.0f} s")
            wanted = ("arithmetic", "size", "took", "worst error")
            print(
                *(line for line in summary.splitlines() if any(w in line for w in wanted)), sep="\n"
            )


if __name__ == "__main__":
    main()
