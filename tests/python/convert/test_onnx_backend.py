"""Every op, through the single-node and expanded models that the onnx package ships."""

import onnx
import pytest

import mezzo
from backend import FOLDER, is_random, read, samples
from graphs import (
    ALL_LOW,
    LOW,
    convert,
    error,
    interface,
    one_thread,
    quietly,
    run_exactly,
    session,
    types,
)

TOLERANCE = {"fp16": 0.02, "bf16": 0.1}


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


@pytest.mark.parametrize(
    ("op", "expected"),
    {
        "DequantizePacked": "fp32",
        "Expm1": "fp32",
        "GeGLU": "follow",
        "GroupedMatMul": "low",
        "Log1p": "fp32",
        "LogCumSumExp": "fp32",
        "Pack": "follow",
        "SwiGLU": "follow",
        "Unpack": "follow",
    }.items(),
)
def test_the_ops_of_later_releases_have_classes_too(op, expected):
    assert mezzo.Policy().explain(f"onnx::{op}", "fp16").startswith(f"onnx::{op}: {expected},")


@pytest.mark.parametrize("target", ["generic", "webgpu"])
def test_a_scan_whose_shapes_only_the_runtime_infers_is_verified(target):
    folder = FOLDER / "test_linear_attention_linear_expanded"
    model = onnx.load(folder / "model.onnx")
    model.opset_import[0].version, model.ir_version = 21, 10
    report = mezzo.onnx.verify(model, convert(model), data=folder, target=target)
    assert 0 < report.verification.error < 0.01
