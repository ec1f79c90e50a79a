"""bf16 with mezzo's provider against the fp32 model in ONNX Runtime and in OpenVINO.

Each has a process of its own and its default threads and optimisations, and they take turns.
OpenVINO gets fixed shapes where the case has them, and picks bf16 itself on a CPU that has it.
"""

import argparse
import importlib.metadata
import statistics
import sys
import tempfile
import warnings
from pathlib import Path
from time import perf_counter

import numpy as np

import mezzo
from benchmarks.common import cpu
from benchmarks.common.turns import Remote, speedup, started, take_turns
from benchmarks.convert import onnx_models

CASES = [
    ("bert", 8),
    ("bert", 1),
    ("resnet50", 8),
    ("resnet50", 1),
    ("minilm", 8),
    ("minilm", 1),
    ("gpt2", 1),
]
TOKENS = 128
PROMPT = 32
NEW_TOKENS = 64
TURN_SECONDS = 0.5
GPT2_CACHE = [f"past_key_values.{i}.{kind}" for i in range(12) for kind in ("key", "value")]


def megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def feed_for(name, batch):
    random = np.random.default_rng(0)
    if name == "resnet50":
        return {"pixel_values": random.standard_normal((batch, 3, 224, 224), np.float32)}
    tokens = random.integers(1000, 20_000, (batch, PROMPT if name == "gpt2" else TOKENS))
    feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    if name != "gpt2":
        return feed | {"token_type_ids": np.zeros_like(tokens)}
    empty = np.zeros((batch, 12, 0, 64), np.float32)
    return feed | {"position_ids": np.arange(PROMPT)[None]} | dict.fromkeys(GPT2_CACHE, empty)


def next_feed(outputs):
    logits, *cache = outputs
    seen = cache[0].shape[2]
    return {
        "input_ids": logits[:, -1:].argmax(-1),
        "attention_mask": np.ones((1, seen + 1), np.int64),
        "position_ids": np.full((1, 1), seen),
    } | dict(zip(GPT2_CACHE, cache, strict=True))


def import_runtime(kind):
    if kind == "openvino":
        sys.modules["openvino_telemetry"] = None  # So that the import reports to nobody.
    return importlib.import_module("openvino" if kind == "openvino" else "onnxruntime")


def load(kind, path, shapes):
    """A function from a feed to the outputs."""
    runtime = import_runtime(kind)
    if kind != "openvino":
        session = (mezzo.onnx.session if kind == "mezzo" else runtime.InferenceSession)(path)
        return lambda feed: session.run(None, feed)
    core = runtime.Core()
    model = core.read_model(path)
    if shapes:
        model.reshape(shapes)
    request = core.compile_model(model, "CPU").create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True).to_tuple()


class Subject:
    def __init__(self, kind, path, name, batch):
        self.feed = feed_for(name, batch)
        self.decodes = name == "gpt2"
        import_runtime(kind)
        self.before = megabytes("VmRSS")
        shapes = {key: list(value.shape) for key, value in self.feed.items()}
        self.run = load(kind, path, None if self.decodes else shapes)
        self.run(self.feed)

    def turn(self):
        """Seconds for a run, or for a token."""
        outputs = self.run(self.feed)
        times = []
        while len(times) < NEW_TOKENS if self.decodes else sum(times) < TURN_SECONDS:
            feed = next_feed(outputs) if self.decodes else self.feed
            start = perf_counter()
            outputs = self.run(feed)
            times.append(perf_counter() - start)
        return statistics.mean(times)

    def memory(self):
        return f"{megabytes('VmRSS') - self.before:.0f} ({megabytes('VmHWM') - self.before:.0f})"


def compare(name, batch, converted, rounds):
    original = onnx_models.folder(name) / "model.onnx"
    paths = {"fp32": original, "mezzo": converted, "openvino": original}
    remotes = started({kind: Remote(Subject, kind, paths[kind], name, batch) for kind in paths})
    times = take_turns(remotes, rounds, "turn")
    cells = [name, str(batch), f"{statistics.median(times['fp32']) * 1e3:.1f}"]
    cells += [f"{speedup(times[kind], times['fp32']):.2f}x" for kind in ("mezzo", "openvino")]
    cells += [remote.call("memory") for remote in remotes.values()]
    for remote in remotes.values():
        remote.close()
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[name for name, _ in CASES])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    versions = [
        f"{name} {importlib.metadata.version(name)}" for name in ("onnxruntime", "openvino")
    ]
    print(cpu.name(), "native" if cpu.has_bf16() else "plain", *versions, sep=", ")
    print("| model | batch | fp32, ms | mezzo | OpenVINO | MB (peak): fp32 | mezzo | OpenVINO |")
    print("|---" * 8 + "|")
    warnings.filterwarnings("ignore", "the opset is raised")
    for name, batch in CASES:
        if name not in arguments.models:
            continue
        with tempfile.TemporaryDirectory() as folder:
            converted = Path(folder) / "model.onnx"
            mezzo.onnx.convert_file(onnx_models.folder(name) / "model.onnx", converted, "bf16")
            compare(name, batch, converted, arguments.rounds)


if __name__ == "__main__":
    main()
