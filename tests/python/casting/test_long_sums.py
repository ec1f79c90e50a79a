"""Every differentiable op in PyTorch's OpInfo, with a fan-in of thousands, against fp64."""

import contextlib
import dataclasses
import inspect
import itertools
import random
import re
import warnings

import pytest
import torch
from torch.utils._pytree import tree_map

import mezzo
from stretching import REFUSALS, arguments_of, call, dense_tensors, stretched, stretches_of

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

LEFT_OUT = (
    "binary_cross_entropy.",  # It is banned.
    "_backward",  # Backward's own ops are never cast.
    "native_group_norm",  # The gradients of its statistics cancel. `group_norm` covers it.
    "flash_attention_for_cpu",  # It trusts its shapes. `scaled_dot_product_attention` covers it.
    "pinv.singular",  # Rounding makes its matrix regular.
    "masked.normalize",  # Without a loss scale, the gradient of its norm underflows in fp16.
    "combinations",  # Its result outgrows any memory.
    # Their random numbers depend on the type or the size.
    *("normal.", "bernoulli.", "dropout.", "multi_head", "fractional_max_pool", "_lowrank"),
    # No stretch leaves their pivots, lengths and bounds valid.
    *("lu_unpack", "_segment_reduce", "tensor_split"),
)
OPS = {
    name: op
    for op in op_db
    if op.supports_autograd
    and {torch.float32, torch.float64} <= op.supported_dtypes("cpu")
    and not any(part in (name := f"{op.name}.{op.variant_test_name}") for part in LEFT_OUT)
}

# These ops trust their arguments, or take far too long for large ones. So only the given axes are
# stretched, each of which is a tensor's number and an axis of it.
SAFE_AXES = {
    "batch_norm": {(0, 0), (0, 2), (0, 3)},
    "grid_sample": {(1, 1), (1, 2)},
    "embedding_bag": {(1, 0), (1, 1), (2, 0), (2, 1)},
    "max_unpool": {(0, 0), (1, 0)},
    "ctc_loss": {(0, 0)},
    "multilabel_margin_loss": {(0, 0), (1, 0)},
    "local_response_norm": {(0, 0), (0, 1), (0, 2)},
    "functional.conv": {(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 0)},
    "mvlgamma": {(0, 0)},
    "diff.": {(0, 0), (0, 1)},
}


def is_safe(name, stretch):
    keys, values = ({axis for n, axis in stretch.axes if n == number} for number in (1, 2))
    if "scaled_dot_product_attention" in name and keys != values:
        return False  # The flash kernel would read past the shorter one.
    return all(
        stretch.argument is None and set(stretch.axes) <= axes
        for part, axes in SAFE_AXES.items()
        if part in name
    )


def cases_of(name, count, allows=is_safe):
    """Up to `count` of the op's samples, each small and stretched, in as many ways as can be."""
    op = OPS[name]
    torch.manual_seed(0)
    samples = map(arguments_of, op.sample_inputs("cpu", torch.float32, requires_grad=True))
    samples = (each | {"dropout_p": 0} if "dropout_p" in each else each for each in samples)
    filled = (each for each in samples if all(tensor.numel() for tensor in dense_tensors(each)))
    by_stretch = {}
    for arguments in itertools.islice(filled, 20 * count):
        for stretch in (each for each in stretches_of(arguments) if allows(name, each)):
            by_stretch.setdefault(stretch, []).append((stretch, arguments))
    groups, dice = list(by_stretch.values()), random.Random(name)
    for each in (groups, *groups):
        dice.shuffle(each)
    candidates = filter(None, itertools.chain(*itertools.zip_longest(*groups)))
    cases = (
        (stretch.apply(arguments, 1), large)
        for stretch, arguments in itertools.islice(candidates, 20 * count)
        if (large := stretched(op, arguments, stretch))
    )
    return itertools.islice(cases, count)


@dataclasses.dataclass
class Trial:
    """An op on arguments that have been rounded to `dtype`."""

    op: object
    arguments: dict
    dtype: torch.dtype

    def __post_init__(self):
        self.expected = self.outcome(torch.float64, contextlib.nullcontext())

    def outcome(self, held_as, region):
        """The results, and then the gradients. Positive seeds let no sum cancel."""

        def rounded(value):
            if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
                return value
            return value.detach().to(self.dtype).to(held_as).requires_grad_(value.requires_grad)

        arguments = tree_map(rounded, self.arguments)
        torch.manual_seed(0)
        with region:
            results = [t for t in dense_tensors(call(self.op, arguments)) if t.is_floating_point()]
        inputs = [tensor for tensor in dense_tensors(arguments) if tensor.requires_grad]
        roots = [result for result in results if result.requires_grad]
        if not inputs or not roots:
            return results
        torch.manual_seed(0)
        seeds = [torch.randint(1, 17, root.shape).div(64).to(root.dtype) for root in roots]
        return results + list(torch.autograd.grad(roots, inputs, seeds, materialize_grads=True))

    def errors(self, held_as, region):
        """Relative, in units of the type's epsilon, and without values that it cannot hold."""
        limits = torch.finfo(self.dtype)
        found = []
        for ours, theirs in zip(self.outcome(held_as, region), self.expected, strict=True):
            ours, theirs = ours.detach().to_dense(), theirs.detach().to_dense()
            held = theirs.abs() < limits.max
            scale = theirs[held].norm() + 1e-4 * theirs.numel() ** 0.5 + limits.tiny
            found.append((ours - theirs)[held].norm().item() / scale.item() / limits.eps)
        return torch.tensor(found).nan_to_num(torch.inf, torch.inf)


def faults_of(op, small, large, dtype, cancellation=10):
    try:
        trial = Trial(op, large, dtype)
        beyond_fp32 = (trial.errors(torch.float32, contextlib.nullcontext()) > 0.5).any()
    except REFUSALS:
        return  # Rounding can make a sample invalid, such as a matrix singular.
    try:
        errors = trial.errors(dtype, mezzo.autocast(dtype))
    except RuntimeError as error:
        yield str(error)
        return
    if beyond_fp32 or (errors <= 2).all():
        return
    with contextlib.suppress(RuntimeError):  # Autocast lacks many kernels.
        theirs = trial.errors(dtype, torch.autocast("cpu", dtype))
        if (errors > 2 * theirs.clamp(min=1)).any():
            yield f"errors of {errors.tolist()}, where autocast has {theirs.tolist()}"
    # Autocast has 16-bit sums of its own. In bf16 one of 2,048 addends is off by about 100 units,
    # while an exact sum of rounded addends is off by a few if they cancel. An overflow is no sum.
    unstretched = Trial(op, small, dtype).errors(dtype, mezzo.autocast(dtype))
    if max(4 * unstretched.max(), cancellation) < errors.max() < torch.inf:
        yield f"errors grow from {unstretched.tolist()} to {errors.tolist()}"


@pytest.fixture
def sweep(dtype, route, monkeypatch):
    # For each sample, torch searches the stack for a test of its own, which takes minutes in all.
    monkeypatch.setattr(inspect, "stack", list)
    warnings.simplefilter("ignore")

    def run(names, count, allows=is_safe, **limits):
        faults, checked = [], set()
        for name in names:
            for case in cases_of(name, count, allows):
                checked.add(name)
                faults += [f"{name}: {f}" for f in faults_of(OPS[name], *case, dtype, **limits)]
        assert faults == []
        assert len(checked) > 0.9 * len(names)

    return run


def test_some_ops_lose_no_more_with_long_sums_than_with_short_ones_or_under_autocast(
    sweep, dtype, route
):
    sweep(random.Random(f"{dtype} {route}").sample(sorted(OPS), 40), count=3)


@pytest.mark.slow
def test_no_op_loses_more_with_long_sums_than_with_short_ones_or_under_autocast(sweep):
    assert len(OPS) > 500
    sweep(OPS, count=16)


@pytest.mark.slow
def test_no_op_loses_more_with_large_windows(sweep):
    """Memory allows these a fan-in of only hundreds, but nothing cancels in their gradients."""

    def enlarges_a_window(name, stretch):
        return stretch.axes and stretch.argument in (2 if name == "unfold." else 1, "kernel_size")

    names = [name for name in OPS if re.search(r"\.(avg|max)_pool|unfold\.", name)]
    sweep(names, count=6, allows=enlarges_a_window, cancellation=2)
