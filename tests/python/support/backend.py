"""The single-node and expanded models that the onnx package ships, with their feeds."""

import copy
import functools
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import numpy_helper

from graphs import FLOAT, element_type, session

FOLDER = Path(onnx.__file__).parent / "backend" / "test" / "data" / "node"


@dataclass
class Sample:
    folder: Path
    model: onnx.ModelProto
    inputs: dict
    expected: list

    @property
    def feed(self):
        """A copy, since ONNX Runtime's BatchNormalization can write to its inputs in training."""
        return copy.deepcopy(self.inputs)


def read(path, declared):
    if declared.HasField("sequence_type"):
        return numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
    if declared.HasField("optional_type"):
        return numpy_helper.to_optional(onnx.OptionalProto.FromString(path.read_bytes()))
    return numpy_helper.to_array(onnx.load_tensor(path))


@functools.cache
def samples():
    found = []
    for folder in sorted(FOLDER.iterdir()):
        model = onnx.load(folder / "model.onnx")
        inputs = model.graph.input
        if all(element_type(value.type) != FLOAT for value in inputs):
            continue
        data = folder / "test_data_set_0"
        feed = {v.name: read(data / f"input_{i}.pb", v.type) for i, v in enumerate(inputs)}
        try:
            found.append(Sample(folder, model, feed, session(model).run(None, feed)))
        except Exception:  # ONNX Runtime has no kernel for it.
            continue
    assert len(found) > 1000
    return found


def is_random(sample):
    return "training_dropout" in sample.folder.name or "bernoulli" in sample.folder.name
