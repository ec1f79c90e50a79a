"""PyTorch's own sample inputs for each op, with some or all of their tensors in 16 bits."""

import contextlib
import inspect
import itertools
import re
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import mezzo

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

pytestmark = pytest.mark.usefixtures("device")

# Banned; results that are uninitialized memory or depend on the storage; backward's own ops; and
# draws whose numbers depend on the type.
LEFT_OUT = (
    "binary_cross_entropy.",
    "empty",
    "resize",
    "as_strided",
    "_backward",
    "normal.in_place",
    *(["uniform"] if torch.__version__ < "2.13" else []),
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


@pytest.fixture
def samples(device, monkeypatch):
    """Yields each op's name, the op, and a few of its samples in fp32."""
    # For each sample, torch searches the stack for a test of its own, which takes minutes in all.
    monkeypatch.setattr(inspect, "stack", list)
    warnings.simplefilter("ignore")

    def generate():
        for op in op_db:
            name = f"{op.name}.{op.variant_test_name}"
            runs = all(torch.float32 in op.supported_dtypes(where) for where in ("cpu", device))
            if runs and "jiterator" not in name and not any(part in name for part in LEFT_OUT):
                inputs = op.sample_inputs(device, torch.float32, requires_grad=op.supports_autograd)
                yield from ((name, op, sample) for sample in itertools.islice(inputs, 0, 12, 3))

    return generate()


def test_every_op_that_works_in_fp32_works_in_a_region_with_any_mix_of_types(samples, dtype):
    faults, checked = [], set()
    for name, op, sample in samples:
        checked.add(name)
        faults += [f"{name}: {fault}" for fault in faults_of(op, sample, dtype)]
    assert faults == []
    assert len(checked) > 600


# CUDA's kernels that add into memory of their inputs' type, most of them with atomics.
SUMMING = re.compile(
    r"(index_add|index_reduce|_index_put_impl|put|scatter_add|scatter_reduce)_?"
    r"|_?upsample_(linear|bilinear|bicubic|trilinear).*_backward"
    r"|(replication_pad|_adaptive_avg_pool|adaptive_max_pool|fractional_max_pool).d_backward"
    r"|(avg_pool3d|max_pool3d_with_indices|grid_sampler_.d|_ctc_loss)_backward"
    r"|_?embedding.*_backward|nll_loss2d_forward|histc"
)


def sums_nothing(name, sample):
    """These reach such a kernel, but write each element once."""
    if name == "index_put.":
        return not sample.kwargs["accumulate"]
    if name == "put.":
        return not sample.args[2]
    return "adaptive_max_pool" in name and set(tree_leaves(sample.args[0])) == {1}


@pytest.mark.only_on("cuda")
def test_no_16_bit_tensor_reaches_a_kernel_that_sums_in_its_type(samples, simulator):
    narrow, reached = set(), set()
    for name, op, sample in samples:
        with simulator.log() as log, contextlib.suppress(RuntimeError, ValueError):
            run(op, sample, torch.bfloat16, lambda position: True, mezzo.autocast("bf16"))
        for launch in (launch for launch in log.launches if SUMMING.fullmatch(launch.name)):
            reached.add(launch.name)
            if torch.bfloat16 in launch.types and not sums_nothing(name, sample):
                narrow.add((name, launch.name))
    assert sorted(narrow) == []
    assert len(reached) > 20
