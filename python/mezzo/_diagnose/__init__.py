"""`diagnose`: why a model fails in 16 bits, and the least change that cures it."""

import itertools
import math
import numbers

from torch import nn

from mezzo._compat import patching, table
from mezzo._config.dtypes import DtypeLike, parse_16_bit_dtype
from mezzo._config.policy import PolicyLike, as_policy
from mezzo._diagnose import symptoms
from mezzo._diagnose.original import Original
from mezzo._diagnose.record import OUTSIDE
from mezzo._diagnose.report import Diagnosis, report_of, report_of_fp32_failure
from mezzo._diagnose.runs import LossFunction, Runner
from mezzo._diagnose.search import Search
from mezzo._diagnose.symptoms import Finding
from mezzo._pickles import public_in
from mezzo._train.temporary import require_whole


@public_in("mezzo")
def diagnose(
    model: nn.Module,
    loss_fn: LossFunction,
    *,
    dtype: DtypeLike,
    policy: PolicyLike = None,
    tolerance: float | None = None,
) -> Diagnosis:
    """Compares forward and backward in `dtype` with fp32, and finds a policy that cures what fails.

    The model, its gradients and buffers, and the random state are left as they were.

    Args:
        model: Plain, which is then tried at O2, or initialized at any level.
        loss_fn: `loss_fn(model)` returns the loss, on the same batch in each of several calls.
        dtype: "fp16" or "bf16", or the `torch.dtype`.
        policy: The one to start from. By default the model's own, or the built-in one.
        tolerance: The relative L2 error allowed in the loss, in each output, and in all gradients
            together. By default 1% in fp16 and 5% in bf16, and more for gradients that pass
            through ReLU and its like.

    Returns:
        A diagnosis with the attributes `passed`, `findings` and `policy`. It prints as a summary.

    Example:
        diagnosis = mezzo.diagnose(model, lambda model: model(**batch).loss, dtype="fp16")
        mezzo.initialize(model, optimizer, dtype="fp16", policy=diagnosis.policy)
    """
    _check_arguments(model, loss_fn, tolerance)
    patching.require(table.DIAGNOSE)
    low, original = parse_16_bit_dtype(dtype), Original(model)
    given = original.settings.policy if original.settings and policy is None else as_policy(policy)
    runner = Runner(original, loss_fn, low, given, tolerance)
    if all(site.is_weight or site.module == OUTSIDE for site in runner.calls):
        raise ValueError(
            "loss_fn ran no op inside the model, in fp32 or 16 bits; it must call the model that "
            "it is given, as in lambda model: model(**batch).loss"
        )
    if failure := _failure_in_fp32(runner):
        return report_of_fp32_failure(runner, given, failure)
    return report_of(runner, given, Search(runner, given).run())


def _check_arguments(model: object, loss_fn: object, tolerance: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    if not callable(loss_fn):
        raise TypeError(
            f"loss_fn must be a function from the model to its loss, such as "
            f"lambda model: model(**batch).loss, but got {type(loss_fn).__name__}"
        )
    if tolerance is not None and not (
        isinstance(tolerance, numbers.Real) and 0 < float(tolerance) < 1
    ):
        raise ValueError(
            f"tolerance is a share between 0 and 1, such as 0.01 for 1%, but got {tolerance!r}"
        )
    require_whole(model, "diagnose")
    tensors = itertools.chain(model.parameters(), model.buffers())
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors):
        raise ValueError(
            "the model has lazy or meta tensors, which hold no values; load its weights, or run "
            "one forward pass, first"
        )


def _failure_in_fp32(runner: Runner) -> Finding | None:
    gradients = (value.gradient for value in runner.reference.weights.values() if value.gradient)
    loss_is_finite = math.isfinite(runner.loss.item())
    if loss_is_finite and not any(each.broken + each.minus_infinities for each in gradients):
        return None
    found = symptoms.first_broken(
        runner.reference.calls.values(), ("backward",) if loss_is_finite else ("forward",)
    )
    if found is None:
        return Finding(OUTSIDE, "", "forward", "fp32", f"the loss is {runner.loss.item()}")
    call, phase = found
    detail = f"its {'result' if phase == 'forward' else 'gradient'} is the first that is not finite"
    if call.site.is_weight and phase == "forward":
        detail = "this weight is not finite"
    elif any(value.summary and value.summary.broken for value in call.inputs):
        detail = "its input is not finite; look at the batch and the buffers"
    return Finding(*call.site, phase, "fp32", detail)
