"""One way to run a model in "fp32" (ONNX Runtime), "mezzo" and "openvino"."""

import importlib.metadata
import sys
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import mezzo
from benchmarks.common import cpu


def describe(*packages):
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    return ", ".join([cpu.name(), "native" if cpu.has_bf16() else "plain", *versions])


def megabytes(field="VmRSS"):
    """What this process has resident, or with "VmHWM" the most that it has had."""
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6


@contextmanager
def converted(path):
    """Yields the path of a temporary bf16 copy of a model."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "model.onnx"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the opset is raised")
            mezzo.onnx.convert_file(path, result, "bf16")
        yield result


def import_runtime(kind):
    if kind == "openvino":
        sys.modules["openvino_telemetry"] = None  # So that the import reports to nobody.
    return importlib.import_module("openvino" if kind == "openvino" else "onnxruntime")


def load(kind, path, shapes=None):
    """A function from a feed to the outputs. Only OpenVINO is told the inputs' `shapes`."""
    runtime = import_runtime(kind)
    if kind != "openvino":
        session = (mezzo.onnx.session if kind == "mezzo" else runtime.InferenceSession)(path)
        return lambda feed: session.run(None, feed)
    core = runtime.Core()
    model = core.read_model(path)
    if shapes:
        model.reshape({name: runtime.PartialShape(list(shape)) for name, shape in shapes.items()})
    request = core.compile_model(model, "CPU").create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True).to_tuple()
