"""ONNX models as text, and oracles that share no code with mezzo."""

import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

import mezzo

CASES = Path(__file__).parents[2] / "onnx" / "cases"
PROGRAM = Path(sys.executable).with_name("mezzo")
X = np.array([[0.6, 1.4], [1.1, 0.9]], np.float32)
W = "float[2,2] w = {0.5, 0.25, -0.25, 1.0}"
ALL_LOW = mezzo.Policy(rules=[{"op": "*", "class": "low"}])
FLOAT, FP16, BF16 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
LOW = {"fp16": FP16, "bf16": BF16}

onnxruntime.set_default_logger_severity(4)


def parse(body, weights=W, io="(float[2,2] x) => (float[2,2] y)", opset=18, domains=(), tail=""):
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in domains)])
    declarations = f"<{weights}>" if weights else ""
    return onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> g {io} {declarations} {{ {body} }} {tail}"
    )


def case(name):
    return onnx.parser.parse_model((CASES / f"{name}.onnxtxt").read_text())


def with_weights(model, **arrays):
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in arrays.items())
    return model


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args, **kwargs)


def convert(model, *args, **kwargs):
    """The result has passed the full checker."""
    converted = quietly(mezzo.onnx.convert, model, *args, **kwargs)
    onnx.checker.check_model(converted, full_check=True)
    return converted


def one_thread():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return options


def session(model):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, one_thread(), providers=["CPUExecutionProvider"])


def run_exactly(model, feed):
    """In numpy, where an fp16 tensor really has 16 bits."""
    with np.errstate(all="ignore"):
        return quietly(ReferenceEvaluator(model).run, None, feed)


def error(expected, actual):
    """The worst relative L2 distance, or for integers the share that differ."""
    if isinstance(expected, list):
        return max((error(e, a) for e, a in zip(expected, actual, strict=True)), default=0.0)
    if expected is None or actual is None:
        return 0.0 if expected is actual else np.inf
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape:
        return np.inf
    if expected.dtype.kind != "f":
        return float(np.mean(expected != actual)) if expected.size else 0.0
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return np.inf
    distance = np.linalg.norm(expected[finite] - actual[finite])
    return float(distance / (np.linalg.norm(expected[finite]) or 1))


def true_error(original, converted, feed=None):
    feed = {"x": X} if feed is None else feed
    return error(session(original).run(None, feed), run_exactly(converted, feed))


def distance_from_emulation(results, converted, feed):
    """`verify` judges the converted model by one that only returns `results`."""
    fixed = onnx.ModelProto()
    fixed.CopyFrom(converted)
    for field in ("node", "initializer", "value_info"):
        fixed.graph.ClearField(field)
    for port, result in zip(fixed.graph.output, results, strict=True):
        value = numpy_helper.from_array(result)
        fixed.graph.node.append(onnx.helper.make_node("Constant", [], [port.name], value=value))
    return quietly(mezzo.onnx.verify, fixed, converted, data=feed, metric="l2").verification.error


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def nodes(model, op=None):
    return [n for g in graphs_in(model.graph) for n in g.node if op in (None, n.op_type)]


def element_type(proto):
    kind = proto.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return element_type(getattr(proto, kind).elem_type)
    return proto.tensor_type.elem_type


def types(model):
    """Each tensor's element type, by ONNX's own inference."""
    found = {}
    for graph in graphs_in(onnx.shape_inference.infer_shapes(model).graph):
        found |= {v.name: element_type(v.type) for v in (*graph.input, *graph.value_info)}
        found |= {v.name: element_type(v.type) for v in graph.output}
        found |= {weight.name: weight.data_type for weight in graph.initializer}
    return found


def op_types(model, op):
    """The type of the result of each node of one op."""
    known = types(model)
    return [known[node.output[0]] for node in nodes(model, op)]


def interface(model):
    return [(v.name, v.type) for v in (*model.graph.input, *model.graph.output)]
