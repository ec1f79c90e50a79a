"""Real models in fp16 on ONNX Runtime's WebGPU provider, beside `mezzo verify`'s emulation of it.

Some samples tune a model, and four others judge it. `make bench-webgpu` sets the provider up.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.common import cpu
from benchmarks.common.webgpu import on_webgpu
from benchmarks.convert import onnx_models
from benchmarks.convert.onnx_accuracy import TOLERANCE, NoResultError, by_peer, mezzo
from benchmarks.convert.onnx_arithmetic import low_share, multiply_adds
from benchmarks.convert.onnx_validity import USABLE, verdict

JUDGES = slice(4, 8)
PEERS = ["onnxruntime", "modelopt"]
# A waveform's L2 distance is one of phases.
NAMES = [name for name in onnx_models.NAMES if name != "piper"]


def print_real_error(original, converted, data):
    """The worst relative L2 distance from the original on the CPU."""
    sessions = onnxruntime.InferenceSession(original), on_webgpu(converted)
    errors = []
    for sample in sorted(Path(data).iterdir()):
        results = (session.run(None, dict(np.load(sample))) for session in sessions)
        for expected, actual in zip(*results, strict=True):
            errors.append(np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected))
    print(json.dumps(float(np.max(errors))))


def real_error(*paths):
    """In a process of its own, since a peer's model can crash it."""
    code = f"import sys, {__spec__.name} as m; m.print_real_error(*sys.argv[1:])"
    done = subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, text=True)
    if done.returncode != 0:
        print(done.stderr[-500:], file=sys.stderr)
        raise NoResultError("does not run")
    return json.loads(done.stdout)


def percent(error):
    return f"{error:.2%}" if np.isfinite(error) else "not finite"


def linked(folder, samples):
    folder.mkdir()
    for sample in samples:
        (folder / sample.name).symlink_to(sample)
    return folder


def judge(converter, folder, scratch, counts, sample_count):
    original, output = folder / "model.onnx", scratch / "fp16.onnx"
    samples = sorted((folder / "data").iterdir())
    others = linked(scratch / "judge", samples[JUDGES])
    del samples[JUDGES]
    if converter == "mezzo":
        data = linked(scratch / "tune", samples[:sample_count])
        search = ["--data", data, f"--tolerance={TOLERANCE}"]
        mezzo("convert", original, "-o", output, "--target", "webgpu", *search)
    else:
        by_peer(converter, folder, output)
    if not output.exists() or verdict(converter, output) not in USABLE:
        raise NoResultError("no valid model")
    real = real_error(original, output, others)
    report = mezzo("verify", original, output, "--data", others, "--target=webgpu", "--metric=l2")
    return [
        percent(real),
        percent(float(report["verification"]["error"])),
        f"{low_share(output, counts):.0%}",
        f"{output.stat().st_size / original.stat().st_size:.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--converters", nargs="+", default=["mezzo", *PEERS])
    parser.add_argument("--samples", type=int, default=4, help="the most that tune a model")
    arguments = parser.parse_args()
    print(f"{cpu.name()}, ONNX Runtime {onnxruntime.__version__}\n")
    print("| model | converter | real error | emulated | multiply-adds in fp16 | size |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in arguments.models or NAMES:
        folder = onnx_models.folder(name)
        counts = multiply_adds(folder / "model.onnx", folder / "data" / "00.npz")
        for converter in arguments.converters:
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    cells = judge(converter, folder, Path(scratch), counts, arguments.samples)
                except NoResultError as error:
                    cells = [str(error), "", "", ""]
            print("|", " | ".join([name, converter, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
