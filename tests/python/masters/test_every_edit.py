"""PyTorch's own sample inputs for each op that writes in place, with a weight as the target."""

import itertools
import warnings

import torch
from torch.utils._pytree import tree_map

import mezzo
from toys import Weight

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

# They change the place of a tensor, or draw numbers.
LEFT_OUT = ("resize", "as_strided", "dropout", "rrelu", "bernoulli", "normal", "uniform")
LEFT_OUT += ("cauchy", "exponential", "geometric", "log_normal")


def as_weight(value, dtype, models):
    if not (isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.numel()):
        return value
    models.append(mezzo.initialize(Weight(value.clone()), dtype=dtype))
    return models[-1].weight.data


def differs(op, sample, dtype):
    models = []
    try:
        expected = op.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs)
        first, args = tree_map(lambda t: as_weight(t, dtype, models), (sample.input, sample.args))
    except (RuntimeError, TypeError, ValueError):
        return False  # Not every sample suits the form in place, or fits into fp16.
    op.inplace_variant(first, *args, **sample.kwargs)
    return not torch.allclose(first.float(), expected, rtol=1e-6, atol=1e-6, equal_nan=True)


def test_each_leaves_in_the_master_what_it_leaves_in_an_fp32_tensor(dtype):
    ops = [op for op in op_db if op.inplace_variant and op.supports_dtype(torch.float32, "cpu")]
    ops = [op for op in ops if not any(part in op.name for part in LEFT_OUT)]
    assert len(ops) > 120
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wrong = {
            op.full_name
            for op in ops
            for sample in itertools.islice(op.sample_inputs("cpu", torch.float32), 4)
            if differs(op, sample, dtype)
        }
    assert not wrong
