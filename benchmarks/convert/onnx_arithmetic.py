"""The share of a model's multiply-adds that have 16 bits, found without asking any converter."""

import json
import tempfile
from math import prod
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

# From the shapes of a node's inputs and of its first output.
MULTIPLY_ADDS = {
    "MatMul": lambda inputs, output: prod(output) * inputs[0][-1],
    "Gemm": lambda inputs, output: prod(inputs[0]) * output[-1],
    "Conv": lambda inputs, output: prod(output) * prod(inputs[1][1:]),
    "LSTM": lambda inputs, output: prod(inputs[0][:2]) * (prod(inputs[1]) + prod(inputs[2])),
}


def _profile(path, sample):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")  # It hides weights' shapes.
    options.enable_profiling = True
    with tempfile.TemporaryDirectory() as scratch:
        options.profile_file_prefix = f"{scratch}/profile"
        session = onnxruntime.InferenceSession(path, options)
        session.run(None, dict(np.load(sample)))
        return json.loads(Path(session.end_profiling()).read_text())


def multiply_adds(path, sample):
    """By node name, in one run on the sample."""
    counts = {}
    for event in _profile(path, sample):
        if count := MULTIPLY_ADDS.get(event.get("args", {}).get("op_name")):
            inputs, outputs = (
                [shape for tensor in event["args"][key] for shape in tensor.values()]
                for key in ["input_type_shape", "output_type_shape"]
            )
            counts[event["name"].removesuffix("_kernel_time")] = count(inputs, outputs[0])
    return counts


def low_share(converted, counts):
    """A node counts if both of its factors are fp16."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(converted)).graph
    values = [*graph.input, *graph.value_info, *graph.output]
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    factors = {node.name: node.input[:2] for node in graph.node if node.op_type in MULTIPLY_ADDS}
    assert factors.keys() == counts.keys(), factors.keys() ^ counts.keys()
    low = sum(
        count
        for name, count in counts.items()
        if all(types[factor] == onnx.TensorProto.FLOAT16 for factor in factors[name])
    )
    return low / sum(counts.values())
