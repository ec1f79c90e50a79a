"""Every op, through the single-node and expanded models that the onnx package ships."""

import copy
import functools
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest
from onnx import numpy_helper

import mezzo
from graphs import (
    ALL_LOW,
    FLOAT,
    LOW,
    convert,
    element_type,
    error,
    interface,
    one_thread,
    quietly,
    run_exactly,
    session,
    types,
)

FOLDER = Path(onnx.__file__).parent / "backend" / "test" / "data" / "node"
TOLERANCE = {"fp16": 0.02, "bf16": 0.1}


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


def stored_outputs(sample):
    data = sample.folder / "test_data_set_0"
    return [read(data / f"output_{i}.pb", v.type) for i, v in enumerate(sample.model.graph.output)]


def failures(check):
    """By model, what `check` returned or raised."""
    found = {}
    for sample in samples():
        try:
            problem = check(sample)
        except Exception as raised:
            problem = f"{type(raised).__name__}: {raised}"
        if problem:
            found[sample.folder.name] = problem
    return found


def has_type(model, dtype):
    return LOW[dtype] in types(model).values()


def emulated_error(sample, converted):
    return mezzo.onnx.verify(sample.model, converted, data=sample.folder).verification.error


def is_random(sample):
    return "training_dropout" in sample.folder.name or "bernoulli" in sample.folder.name


def error_of(sample, converted):
    """The worst of three views: ONNX Runtime, numpy's 16 bits, and mezzo's emulation."""
    errors = [emulated_error(sample, converted)]
    actual = session(converted).run(None, sample.feed)
    if not is_random(sample):
        errors.append(error(sample.expected, actual))
        try:
            agrees = error(sample.expected, run_exactly(sample.model, sample.feed)) < 1e-4
            exact = run_exactly(converted, sample.feed)
        except Exception:  # The reference evaluator lacks the op, or lacks it in 16 bits.
            agrees = False
        if agrees:
            errors.append(error(sample.expected, exact))
    return max(errors)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_the_default_policy_breaks_none(dtype):
    def check(sample):
        converted = convert(sample.model, dtype, target="cpu")
        assert interface(converted) == interface(sample.model)
        if converted.graph == sample.model.graph:
            return None
        found = error_of(sample, converted)
        return f"error {found}" if found > TOLERANCE[dtype] else None

    assert failures(check) == {}


@pytest.mark.slow
def test_with_every_op_in_fp16_all_load_and_most_are_right():
    right = []

    def check(sample):
        converted = convert(sample.model, "fp16", policy=ALL_LOW, target="cpu")
        found = error_of(sample, converted)
        right.append(has_type(converted, "fp16") and found <= TOLERANCE["fp16"])

    assert failures(check) == {}
    print(f"{sum(right)} of {len(right)} are converted and right")
    assert sum(right) >= 0.85 * len(right)


@pytest.mark.slow
def test_with_every_op_in_bf16_all_are_valid_and_verify_runs_them():
    def check(sample):
        converted = convert(sample.model, "bf16", policy=ALL_LOW)
        emulated_error(sample, converted)
        # Whatever raising the opset did to the model, its meaning is the same.
        if converted.opset_import != sample.model.opset_import:
            found = emulated_error(sample, mezzo.onnx.restore(converted))
            return f"error {found} after restoring" if found > TOLERANCE["bf16"] else None
        return None

    assert failures(check) == {}


@pytest.mark.parametrize("policy", [None, ALL_LOW], ids=["default", "all-low"])
def test_in_bf16_for_any_runtime_all_run_right_in_a_session(policy):
    """A model that bf16 itself spoils may be as far off as its emulation is."""

    def check(sample):
        converted = convert(sample.model, "bf16", policy=policy)
        actual = quietly(mezzo.onnx.session, converted, one_thread()).run(None, sample.feed)
        # For a masked score ONNX Runtime gives the lowest float, and the standard minus infinity.
        found = min(error(right, actual) for right in (sample.expected, stored_outputs(sample)))
        if is_random(sample):
            return None
        if found > 0.02 and found > 1.1 * emulated_error(sample, converted):
            return f"error {found}"
        return f"error {found}" if policy is None and found > TOLERANCE["bf16"] else None

    assert failures(check) == {}


def test_every_standard_op_has_a_class():
    policy = mezzo.Policy()
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain in ("", "ai.onnx.ml"):
            explanation = policy.explain(f"{schema.domain or 'onnx'}::{schema.name}", "fp16")
            assert "in no list" not in explanation
