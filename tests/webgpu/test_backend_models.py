"""ONNX's backend models in the WebGPU provider.

It has few kernels for the newest opsets, and leaves those to the CPU. So each model also runs at
opset 19, where that is valid.
"""

import copy
import dataclasses
import random

import onnx
import pytest

from backend import is_random, samples
from benchmarks.common.webgpu import on_webgpu
from graphs import ALL_LOW, convert, error

OLDER_OPSET = 19
QUICK = 100


def at_both_opsets(sample):
    yield sample
    model = copy.deepcopy(sample.model)
    if model.opset_import[0].version > OLDER_OPSET:
        model.opset_import[0].version = OLDER_OPSET
        yield dataclasses.replace(sample, model=model)


def is_right_in_fp32(sample):
    try:
        onnx.checker.check_model(sample.model, full_check=True)
        return error(sample.expected, on_webgpu(sample.model).run(None, sample.feed)) < 1e-3
    except Exception:  # It is not valid at that opset, or the provider fails on it anyway.
        return False


def problem_with(sample):
    try:
        actual = on_webgpu(convert(sample.model, target="webgpu")).run(None, sample.feed)
        forced = convert(sample.model, target="webgpu", policy=ALL_LOW)
        on_webgpu(forced).run(None, sample.feed)
    except Exception as raised:
        return f"{type(raised).__name__}: {raised}"
    found = error(sample.expected, actual)
    return f"error {found}" if found > 0.02 and not is_random(sample) else None


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_what_is_right_in_fp32_stays_right_and_runs_with_every_op_low(whole):
    chosen = samples() if whole else random.Random(0).sample(samples(), QUICK)
    usable = [one for each in chosen for one in at_both_opsets(each) if is_right_in_fp32(one)]
    print(f"{len(usable)} models")
    assert len(usable) > 0.8 * len(chosen)
    problems = {
        (sample.folder.name, sample.model.opset_import[0].version): problem
        for sample in usable
        if (problem := problem_with(sample))
    }
    assert problems == {}
