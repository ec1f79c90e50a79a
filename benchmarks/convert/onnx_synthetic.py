"""Writes a transformer-like graph with small weights: `onnx_synthetic.py NODES OUT.onnx`."""

import sys

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH = 16
LAYER_NODES = 25


def transformer(node_count):
    nodes, weights = [], []
    generator = np.random.default_rng(0)

    def op(kind, *inputs, **attributes):
        name = f"/layers.{len(nodes) // LAYER_NODES}/{kind}_{len(nodes) % LAYER_NODES}"
        nodes.append(helper.make_node(kind, inputs, [f"{name}_output"], name, **attributes))
        return nodes[-1].output[0]

    def weight(*shape):
        values = np.float32(generator.normal(0, WIDTH**-0.5, shape))
        weights.append(numpy_helper.from_array(values, f"weight_{len(weights)}"))
        return weights[-1].name

    def linear(x):
        return op("Add", op("MatMul", x, weight(WIDTH, WIDTH)), weight(WIDTH))

    def add_and_norm(x, y):
        return op("LayerNormalization", op("Add", x, y), weight(WIDTH), weight(WIDTH))

    x = "input"
    for _ in range(node_count // LAYER_NODES):
        query, key, value = linear(x), linear(x), linear(x)
        scores = op("MatMul", query, op("Transpose", key, perm=[0, 2, 1]))
        attention = op("Softmax", op("Add", op("Mul", scores, weight()), "mask"))
        x = add_and_norm(x, linear(op("MatMul", attention, value)))
        hidden = linear(x)
        x = add_and_norm(x, linear(op("Mul", op("Mul", hidden, op("Sigmoid", hidden)), weight())))
    assert len(nodes) == node_count

    def tensor(name, last):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", "time", last])

    inputs = [tensor("input", WIDTH), tensor("mask", "time")]
    graph = helper.make_graph(nodes, "transformer", inputs, [tensor(x, WIDTH)], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    onnx.save(transformer(int(sys.argv[1])), sys.argv[2])
