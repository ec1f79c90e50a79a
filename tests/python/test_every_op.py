"""PyTorch's own sample inputs for each op, with some or all of their tensors in 16 bits."""

import contextlib
import inspect
import itertools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

import mezzo

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

# Banned; results that are uninitialized memory or depend on the storage; backward's own ops; and a
# draw whose numbers depend on the type.
LEFT_OUT = (
    "binary_cross_entropy.",
    "empty",
    "resize",
    "as_strided",
    "_backward",
    "normal.in_place",
)


def is_fp32(value):
    return isinstance(value, torch.Tensor) and (value.dtype, value.layout) == (
        torch.float,
        torch.strided,
    )


def floating(tree):
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return [t for t in tensors if t.is_floating_point() and t.layout == torch.strided]


def run(op, sample, dtype, stays_narrow, region):
    """Forward and backward on the sample, rounded to `dtype`. Returns the results."""
    positions = itertools.count()

    def rounded(value):
        if not is_fp32(value):
            return value
        narrow = value.detach().to(dtype)
        kept = narrow if stays_narrow(next(positions)) else narrow.float()
        return kept.requires_grad_(value.requires_grad)

    first, args, kwargs = tree_map(rounded, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    with region:
        results = floating(op(first, *args, **kwargs))
    if trained := [result.float().sum() for result in results if result.requires_grad]:
        sum(trained).backward()
    return results


def faults_of(op, sample, dtype):
    try:
        expected = run(op, sample, dtype, lambda position: False, contextlib.nullcontext())
    except (RuntimeError, ValueError):
        return  # Rounding can make a sample invalid, such as a matrix singular.
    for stays_narrow in (lambda position: True, lambda position: position == 0, bool):
        try:
            actual = run(op, sample, dtype, stays_narrow, mezzo.autocast(dtype))
        except RuntimeError as error:
            yield str(error)
            continue
        for ours, theirs in zip(actual, expected, strict=True):
            difference = (ours.double() - theirs)[theirs.isfinite()].norm()
            if not difference <= 0.04 * (theirs[theirs.isfinite()].double().norm() + 0.01):
                yield f"differs by {difference:.3g}"


def test_every_op_that_works_in_fp32_works_in_a_region_with_any_mix_of_types(dtype, monkeypatch):
    # For each sample, torch searches the stack for a test of its own, which takes minutes in all.
    monkeypatch.setattr(inspect, "stack", list)
    faults, checked = [], 0
    for op in op_db:
        name = f"{op.name}.{op.variant_test_name}"
        runs_on_the_cpu = torch.float32 in op.supported_dtypes("cpu") and "jiterator" not in name
        if not runs_on_the_cpu or any(part in name for part in LEFT_OUT):
            continue
        checked += 1
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            samples = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)
            for sample in itertools.islice(samples, 0, 12, 3):
                faults += [f"{name}: {fault}" for fault in faults_of(op, sample, dtype)]
    assert faults == []
    assert checked > 600
