"""Random graphs, and the check of the provider's results on each SIMD target that this CPU has."""

import ctypes
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import mezzo
from graphs import ALL_LOW, BF16, FLOAT, convert, distance_from_emulation, with_weights
from mezzo.onnx import _provider as _onnx_provider

# The provider may skip the rounding of a result, which is at most half a step of bf16.
ROUNDING = 2**-8
SEEDS = range(25)


class Sketch:
    """A graph in the making. Its inputs have no declared sizes."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.feed, self.weights = [], {}, {}

    def sizes(self, count, most, least=1):
        return self.random.integers(least, most + 1, count).tolist()

    def choice(self, *options):
        return options[self.random.integers(len(options))]

    def tensor(self, values, constant=True):
        name = f"t{len(self.feed) + len(self.weights)}"
        (self.weights if constant else self.feed)[name] = np.asarray(values)
        return name

    def numbers(self, shape, constant=False, low=-2):
        return self.tensor(self.random.uniform(low, 2, shape).astype("f"), constant)

    def either(self, shape, **options):
        return self.numbers(shape, self.choice(False, True), **options)

    def broadcastable(self, shape):
        return [self.choice(size, size, 1) for size in shape[self.choice(0, 0, 1, len(shape)) :]]

    def node(self, op, *inputs, results=1, **attributes):
        names = [f"n{len(self.nodes)}_{i}" for i in range(results)]
        domain, _, op = op.rpartition("::")
        self.nodes.append(helper.make_node(op, inputs, names, domain=domain, **attributes))
        return names[0] if results == 1 else names

    def model(self, output, rank, opset):
        """For several outputs, `output` and `rank` are lists."""

        def port(name, kind, rank):
            return helper.make_tensor_value_info(name, kind, [None] * rank)

        inputs = [
            port(name, helper.np_dtype_to_tensor_dtype(values.dtype), values.ndim)
            for name, values in self.feed.items()
        ]
        ends = zip(output, rank, strict=True) if isinstance(output, list) else [(output, rank)]
        graph = helper.make_graph(self.nodes, "g", inputs, [port(n, FLOAT, r) for n, r in ends])
        imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, ir_version=10, opset_imports=imports)
        return with_weights(model, **self.weights)


def provider_alone(model, options=None):
    """Nothing is restored first, so the load fails unless the provider takes the bf16 nodes."""
    options = options or onnxruntime.SessionOptions()
    # Threads that spin would starve the other processes of the test run.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    _onnx_provider.add_to(options)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def each_route():
    """Limits the kernels to each kind of bf16 instructions, and then to each SIMD target."""
    kernels = ctypes.CDLL(str(Path(mezzo.__file__).with_name("libmezzo_kernels.so")))
    limit = kernels["_ZN5mezzo7kernels23limit_bf16_instructionsENS0_16Bf16InstructionsE"]
    disable_targets = kernels["_ZN3hwy14DisableTargetsEl"]
    amx, avx512, none = 2, 1, 0
    avx2, sse4 = 1 << 9, 1 << 11  # Highway's bits. A better target has a lower one.
    try:
        for instructions, best in [(amx, 1), (avx512, 1), (none, 1), (none, avx2), (none, sse4)]:
            limit(instructions)
            disable_targets(ctypes.c_int64(best - 1))
            yield
    finally:
        limit(amx)
        disable_targets(ctypes.c_int64(0))


def check(sketch, output, rank, tolerance=ROUNDING, opset=23, policy=ALL_LOW):
    original = sketch.model(output, rank, opset)
    converted = convert(original, "bf16", policy=policy)
    inferred = onnx.shape_inference.infer_shapes(converted).graph.value_info
    assert BF16 in [value.type.tensor_type.elem_type for value in inferred]
    session = provider_alone(converted)
    runs = [session.run(None, sketch.feed) for _ in each_route()]
    for results in {b"".join(each.tobytes() for each in run): run for run in runs}.values():
        distance = distance_from_emulation(results, converted, sketch.feed)
        assert distance <= tolerance, f"{distance} for\n{onnx.printer.to_text(converted)[-1500:]}"


def windows(s, rank, pads_within=False):
    """The sizes of an image, and the attributes of a window that fits it."""
    kernel = s.sizes(rank, 4)
    attributes = {"kernel_shape": kernel, "strides": s.sizes(rank, 3)}
    if s.choice(False, False, True):
        attributes["strides"] = np.minimum(attributes["strides"], kernel).tolist()
        attributes["auto_pad"] = s.choice("SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        attributes["dilations"] = s.sizes(rank, 2)
        attributes["pads"] = [s.sizes(1, k - pads_within, least=0)[0] for k in 2 * kernel]
    return s.sizes(rank, 9 if rank == 3 else 24, least=7), attributes
