"""Each kind of layer in mezzo's provider and in OpenVINO, as a share of the CPU's measured peak.

A model repeats its layer, with new weights each time, so that converting the input and the output
counts for little. OpenVINO runs oneDNN's own kernels.
"""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.common import cpu
from benchmarks.common.turns import Remote, started, take_turns
from benchmarks.deploy.provider_runtimes import converted, describe, load

REPEATS = 12


class Chain:
    """A model in the making, and the operations in its products."""

    def __init__(self, *shape):
        self.shape, self.last, self.operations = shape, "x", 0
        self.nodes, self.weights = [], []
        self.random = np.random.default_rng(0)

    def constant(self, values):
        self.weights.append(numpy_helper.from_array(values, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, depth, *shape):
        return self.constant(np.float32(self.random.standard_normal(shape) / depth**0.5))

    def add(self, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [f"t{len(self.nodes)}"], **attributes))
        self.last = self.nodes[-1].output[0]
        return self.last

    def conv(self, inputs, outputs, kernel, groups=1):
        window = [kernel] * (len(self.shape) - 2)
        depth = inputs // groups * np.prod(window)
        weights = self.weight(depth, outputs, inputs // groups, *window)
        pads = [kernel // 2] * 2 * len(window)
        self.add(
            "Relu",
            self.add("Conv", self.last, weights, self.weight(1, outputs), pads=pads, group=groups),
        )
        self.operations += 2 * depth * outputs * np.prod(self.shape[2:])

    def linear(self, inputs, outputs):
        product = self.add("MatMul", self.last, self.weight(inputs, inputs, outputs))
        self.add("Add", product, self.weight(1, outputs))
        self.operations += 2 * inputs * outputs * self.shape[0]

    def attention(self):
        x = self.last
        scores = self.add("MatMul", x, self.add("Transpose", x, perm=[0, 1, 3, 2]))
        weights = self.add("Softmax", self.add("Mul", scores, self.constant(np.float32(0.125))))
        self.add("MatMul", weights, x)
        self.operations += 4 * np.prod(self.shape) * self.shape[2]

    def save(self, path):
        ports = [
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, self.shape)]
            for name in ("x", self.last)
        ]
        graph = helper.make_graph(self.nodes, "chain", *ports, self.weights)
        onnx.save(
            helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]),
            path,
        )


def convolutions(channels, image, kernel, groups=1):
    """The widths in `channels` take turns."""
    chain = Chain(1, channels[0], *image)
    for inputs, outputs in itertools.pairwise((channels * REPEATS)[: REPEATS + 1]):
        chain.conv(inputs, outputs, kernel, groups)
    return chain


def linears(rows, widths):
    chain = Chain(rows, widths[0])
    for inputs, outputs in itertools.pairwise((widths * REPEATS)[: REPEATS + 1]):
        chain.linear(inputs, outputs)
    return chain


def attentions(*shape):
    chain = Chain(*shape)
    for _ in range(REPEATS):
        chain.attention()
    return chain


LAYERS = {
    "3x3 convolution, 64 channels, 56x56": lambda: convolutions([64], (56, 56), 3),
    "3x3 convolution, 512 channels, 7x7": lambda: convolutions([512], (7, 7), 3),
    "3x3 convolution, 16 channels, 128x128": lambda: convolutions([16], (128, 128), 3),
    "1x1 convolution, 64 and 256 channels, 56x56": lambda: convolutions([64, 256], (56, 56), 1),
    "1x1 convolution, 24 and 144 channels, 56x56": lambda: convolutions([24, 144], (56, 56), 1),
    "3x3 convolution, 256 channels in 32 groups, 28x28": lambda: convolutions(
        [256], (28, 28), 3, 32
    ),
    "3x3 depthwise convolution, 144 channels, 56x56": lambda: convolutions([144], (56, 56), 3, 144),
    "7x7 depthwise convolution, 384 channels, 14x14": lambda: convolutions([384], (14, 14), 7, 384),
    "7-tap convolution, 128 channels, 4,000 samples": lambda: convolutions([128], (4000,), 7),
    "Linear, 768 and 3,072 wide, 1,024 rows": lambda: linears(1024, [768, 3072]),
    "Linear, 384 and 1,536 wide, 78 rows": lambda: linears(78, [384, 1536]),
    "Linear, 2,048 and 4,096 wide, 1 row": lambda: linears(1, [2048, 4096]),
    "Attention, 12 heads of 64, 128 tokens": lambda: attentions(1, 12, 128, 64),
    "Attention, 6 heads of 64, 1,500 tokens": lambda: attentions(1, 6, 1500, 64),
}


class Subject:
    def __init__(self, kind, path, shape):
        self.run = load(kind, path)
        self.feed = {"x": np.random.default_rng(1).standard_normal(shape, np.float32)}

    def turn(self):
        times = []
        while sum(times) < 0.2 or len(times) < 3:
            start = perf_counter()
            self.run(self.feed)
            times.append(perf_counter() - start)
        return statistics.median(times)


def measure(chain, rounds):
    """The operations a second of mezzo and of OpenVINO."""
    with tempfile.TemporaryDirectory() as folder:
        chain.save(path := Path(folder) / "model.onnx")
        with converted(path) as small:
            paths = {"mezzo": small, "openvino": path}
            remotes = started(
                {kind: Remote(Subject, kind, paths[kind], chain.shape) for kind in paths}
            )
    times = take_turns(remotes, rounds, "turn")
    for remote in remotes.values():
        remote.close()
    return [chain.operations / statistics.median(each) for each in times.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="only the layers with these words")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    peak = cpu.peak()
    print(f"{describe('onnxruntime', 'openvino')}, peak {peak / 1e9:.0f} GFLOP/s\n")
    print("| layer | mezzo, GFLOP/s | of the peak | OpenVINO, of the peak |\n|---|---|---|---|")
    for name, make in LAYERS.items():
        if arguments.words in name:
            ours, theirs = measure(make(), arguments.rounds)
            print(
                f"| {name} | {ours / 1e9:.0f} | {ours / peak:.0%} | {theirs / peak:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
