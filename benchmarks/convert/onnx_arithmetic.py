"""The share of a model's multiply-adds that have 16 bits, found without asking any converter."""

import json
import sys
import tempfile
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime

# From the shapes of a node's inputs and of its first output.
MULTIPLY_ADDS = {
    "MatMul": lambda inputs, output: prod(output) * inputs[0][-1],
    "Gemm": lambda inputs, output: prod(inputs[0]) * output[-1],
    "Conv": lambda inputs, output: prod(output) * prod(inputs[1][1:]),
    "ConvTranspose": lambda inputs, output: prod(inputs[0]) * prod(inputs[1][1:]),
    "LSTM": lambda inputs, output: prod(inputs[0][:2]) * (prod(inputs[1]) + prod(inputs[2])),
}


class Product(NamedTuple):
    name: str  # Empty if the node has none.
    output: str


def _products(graph):
    return [node for node in graph.node if node.op_type in MULTIPLY_ADDS]


def _profile(model, sample):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")  # It hides weights' shapes.
    options.enable_profiling = True
    with tempfile.TemporaryDirectory() as scratch:
        options.profile_file_prefix = f"{scratch}/profile"
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        session.run(None, dict(np.load(sample)))
        return json.loads(Path(session.end_profiling()).read_text())


def multiply_adds(path, sample):
    """By `Product`, in one run on the sample."""
    model = onnx.load(path)
    products, counts = {}, {}
    for i, node in enumerate(_products(model.graph)):
        product = Product(node.name, node.output[0])
        node.name = f"product {i}"  # The profile knows nodes only by name.
        products[f"{node.name}_kernel_time"] = product
    for event in _profile(model, sample):
        if product := products.get(event["name"]):
            count = MULTIPLY_ADDS[event["args"]["op_name"]]
            inputs, outputs = (
                [shape for tensor in event["args"][key] for shape in tensor.values()]
                for key in ["input_type_shape", "output_type_shape"]
            )
            counts[product] = count(inputs, outputs[0])
    return counts


def _nearest_products(value, producers):
    """Those that the value is made from, with no other product in between."""
    products, pending, seen = [], [value], set()
    while pending:
        node = producers.get(pending.pop())
        if node is None or id(node) in seen:
            continue
        seen.add(id(node))
        if node.op_type in MULTIPLY_ADDS:
            products.append(node)
        elif node.op_type not in {"Shape", "Size"}:
            pending += node.input
    return products


def low_share(converted, counts):
    """A product counts if both of its factors are fp16.

    It is found by its name, or else by its output's, behind whatever casts and sums now make that.
    If it was split, all of its parts must be fp16. One that is not found is named on stderr, and
    does not count.
    """
    graph = onnx.shape_inference.infer_shapes(onnx.load(converted)).graph
    values = [*graph.input, *graph.value_info, *graph.output]
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    named = {node.name: [node] for node in _products(graph) if node.name}
    producers = {output: node for node in graph.node for output in node.output}
    low = 0
    for product, count in counts.items():
        parts = named.get(product.name) or _nearest_products(product.output, producers)
        if not parts:
            print(f"{converted} lacks {product}", file=sys.stderr)
        if {types.get(x) for part in parts for x in part.input[:2]} == {onnx.TensorProto.FLOAT16}:
            low += count
    return low / sum(counts.values())
