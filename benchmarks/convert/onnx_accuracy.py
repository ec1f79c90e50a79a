"""Real models in fp16, from mezzo and from its peers, judged by `mezzo verify` on real inputs."""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.convert import onnx_models, onnx_peers
from benchmarks.convert.onnx_arithmetic import low_share, multiply_adds
from benchmarks.convert.onnx_validity import SOUND, USABLE, verdict

TOLERANCE = 0.01
NAMES = ["minilm", "bert", "resnet50", "gpt2", "lstm", "flan-t5", "detr"]


class NoResultError(Exception):
    """Its message takes the place of the figures."""


def mezzo(*arguments):
    """The command's report, also if the tolerance was not met."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.json"
        command = ["mezzo", *arguments, "--report", report]
        if subprocess.run(command, stdout=subprocess.DEVNULL).returncode not in (0, 1):
            raise NoResultError(f"`mezzo {arguments[0]}` fails")
        return json.loads(report.read_text())


def by_default(folder, output):
    mezzo("convert", folder / "model.onnx", "-o", output)


def by_search(folder, output):
    search = ["--data", folder / "data", "--tolerance", str(TOLERANCE)]
    report = mezzo("convert", folder / "model.onnx", "-o", output, *search)
    if not output.exists():
        raise NoResultError("finds no plan")
    return report["conversion"]["runs"]


def by_peer(peer, folder, output):
    try:
        onnx_peers.convert(peer, folder / "model.onnx", output, sample=folder / "data" / "00.npz")
    except Exception as error:
        print(f"{peer}: {error!r}", file=sys.stderr)
        raise NoResultError("crashes") from error


# Each writes the output, and returns how often it ran the model, if at all.
CONVERTERS = {"mezzo": by_default, "mezzo, search": by_search} | {
    peer: partial(by_peer, peer) for peer in onnx_peers.IN_PROCESS
}


def judge(converter, folder, output, counts):
    original = folder / "model.onnx"
    runs = CONVERTERS[converter](folder, output)
    validity = verdict(converter, output)
    if validity not in USABLE:
        raise NoResultError(validity)
    report = mezzo("verify", original, output, "--data", folder / "data")
    error = float(report["verification"]["error"])
    figure = f"{error:.2%}" if error < float("inf") else "not finite"
    return [
        figure if validity == SOUND else f"{figure} ({validity})",
        f"{low_share(output, counts):.1%}",
        f"{output.stat().st_size / original.stat().st_size:.2f}",
        str(runs or ""),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(onnx_models.NAMES)}")
    names = parser.parse_args().models or NAMES
    if unknown := set(names) - set(onnx_models.NAMES):
        parser.error(f"no such model: {', '.join(unknown)}")
    print("| model | converter | error | multiply-adds in fp16 | size | runs |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in names:
        folder = onnx_models.folder(name)
        counts = multiply_adds(folder / "model.onnx", folder / "data" / "00.npz")
        for converter in CONVERTERS:
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    cells = judge(converter, folder, Path(scratch) / "fp16.onnx", counts)
                except NoResultError as error:
                    cells = [str(error), "", "", ""]
            print("|", " | ".join([name, converter, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
