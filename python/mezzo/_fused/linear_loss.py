"""An output layer and its cross-entropy, on a few rows at a time, so that whole logits never exist.

A summed loss finds its gradients in the forward pass, while each chunk's logits are there, so no
product is repeated. That cannot be done for a loss by row, nor in fp16, where the gradients need
the loss scale. There backward computes the logits again.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo._compat import marks, patching, table
from mezzo._extension import NARROW, native, outside_regions


@dataclasses.dataclass(frozen=True)
class Loss:
    """The arguments of `cross_entropy`, under their names there."""

    target: Tensor
    weight: Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0

    def of(self, logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, **vars(self))

    def factors(self, classes: int) -> Tensor:
        """What each row's loss counts for."""
        counts = self.target != self.ignore_index
        factors = counts.float()
        if self.weight is not None:
            factors *= self.weight[self.target.clamp(0, classes - 1)]
        return (factors / factors.sum()).where(counts, 0) if self.reduction == "mean" else factors


def is_ordinary(rows: Tensor, weight: Tensor, bias: Tensor | None, loss: Loss) -> bool:
    """Anything else is rare, or a mistake for PyTorch to report."""
    floats = [each for each in (rows, weight, bias, loss.weight) if each is not None]
    return (
        native.runs_in_16_bits()
        and all(native.is_plain(t) and t.device == rows.device for t in (*floats, loss.target))
        and all(each.dtype in (torch.float32, *NARROW) for each in floats)
        and rows.dim() == weight.dim() == 2
        and rows.shape[1] == weight.shape[1]
        and weight.numel() > 0
        and all(each.shape == weight.shape[:1] for each in floats[2:])
        and (loss.target.shape, loss.target.dtype) == (rows.shape[:1], torch.int64)
        and loss.reduction in {"mean", "sum", "none"}
        and 0 <= loss.label_smoothing <= 1
        and (loss.weight is None or not (loss.label_smoothing or loss.weight.requires_grad))
    )


def linear_loss(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    loss: Loss,
    linear: Callable[..., Tensor] = F.linear,
) -> Tensor:
    """For what `is_ordinary`. The products have the type that the policy gives `linear`."""
    # On a GPU the count of the rows would have to be waited for.
    if rows.is_cpu and loss.reduction != "none":
        kept = (loss.target != loss.ignore_index).nonzero()[:, 0]
        if 0 < len(kept) < 0.95 * len(rows):
            rows, loss = rows[kept], dataclasses.replace(loss, target=loss.target[kept])
    if len(rows) <= _rows_per_chunk(weight):
        return loss.of(linear(rows, weight, bias))
    dtype = type_of_logits(rows, weight, linear)
    return outside_regions(_in_chunks, (rows, weight, bias), loss, dtype)


def _in_chunks(operands: Sequence[Tensor | None], loss: Loss, dtype: torch.dtype) -> Tensor:
    counted = [each if each is None else native.count_use(each) for each in operands]
    result: Tensor = _LinearLoss.apply(*counted, loss, dtype, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
    return result


def type_of_logits(rows: Tensor, weight: Tensor, linear: Callable[..., Tensor]) -> torch.dtype:
    return linear(rows.new_zeros(1, 2), weight.new_zeros(1, 2), None).dtype


def _rows_per_chunk(weight: Tensor) -> int:
    """Each chunk adds to the whole of the weight's fp32 gradient, which takes rows to repay."""
    width = weight.shape[1]
    return max(min(2 * width, 1024), width // 2, 128)


def _replace_by_slopes(
    logits: Tensor, target: Tensor, factors: Tensor | None, loss: Loss
) -> Tensor:
    """`native.replace_by_slopes`, and its formula for the calls that it declines."""
    ignored, smoothing = loss.ignore_index, loss.label_smoothing
    losses = native.replace_by_slopes(logits, target, factors, ignored, smoothing)
    if losses is not None:
        return losses
    logs, counts = logits.float().log_softmax(1), target != ignored
    losses = F.nll_loss(logs, target, ignore_index=ignored, reduction="none")
    if smoothing:
        losses = losses.lerp(-logs.mean(1).where(counts, 0), smoothing)
    if factors is not None:
        slopes, places = logs.exp_().sub_(smoothing / logs.shape[1]), (target * counts)[:, None]
        slopes.scatter_(1, places, slopes.gather(1, places) - (1 - smoothing))
        torch.mul(slopes, factors[:, None], out=logits)
    return losses


def _run_chunks(
    operands: Sequence[Any], loss: Loss, dtype: torch.dtype, factors: Tensor, needs: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """Each row's loss, and in fp32 the needed gradients of their sum under `factors`."""
    narrow: list[Any] = [each if each is None else each.detach().to(dtype) for each in operands]
    rows, weight, bias = narrow
    gradients = of_rows, of_weight, of_bias = [
        each.new_empty(each.shape, dtype=torch.float32) if needed else None
        for each, needed in zip(operands, needs, strict=True)
    ]
    chunks = -(-len(rows) // _rows_per_chunk(weight))
    size = -(-len(rows) // chunks)
    memory, target, losses = rows.new_empty(size, len(weight)), loss.target.contiguous(), []
    for start in range(0, len(rows), size):
        part = slice(start, start + size)
        logits = memory[: len(rows) - start]
        native.write_product(logits, rows[part], weight.T, bias)
        wanted = factors[part] if any(needs) else None
        losses.append(_replace_by_slopes(logits, target[part], wanted, loss))
        if of_rows is not None:
            native.write_product(of_rows[part], logits, weight, None)
        if of_weight is not None:
            native.write_product(of_weight, logits.T, rows[part], of_weight if start else None)
        if of_bias is not None:
            sums, ones = of_bias[None], logits.new_ones(1, len(logits))
            native.write_product(sums, ones, logits, sums if start else None)
    return torch.cat(losses), gradients


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, loss, dtype, records = arguments
        factors = loss.factors(len(operands[1]))
        is_early = records and loss.reduction != "none" and dtype != torch.float16
        needs = [is_early and needed for needed in ctx.needs_input_grad[:3]]
        losses, gradients = _run_chunks(operands, loss, dtype, factors, needs)
        ctx.save_for_backward(*operands, loss.target, factors)
        ctx.loss, ctx.dtype, ctx.gradients = loss, dtype, gradients if is_early else None
        losses *= factors
        if loss.reduction == "none":
            return losses
        # As in PyTorch, the mean of no rows is NaN.
        return (
            losses.sum()
            if loss.reduction == "sum"
            else losses.sum().where(factors.any(), torch.nan)
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        *operands, _, factors = ctx.saved_tensors
        needs, early, ctx.gradients = ctx.needs_input_grad[:3], ctx.gradients, None

        def differentiate() -> list[Tensor | None]:
            if torch.is_grad_enabled() or not native.is_plain(gradient):
                return _by_formula(operands, ctx.loss, gradient, needs)
            if early is None:
                return _run_chunks(operands, ctx.loss, ctx.dtype, factors * gradient, needs)[1]
            return [each if each is None else each.mul_(gradient) for each in early]

        results = outside_regions(differentiate)
        if needs[1]:
            native.note_dense_gradient(1)
        # The engine rounds each to the type of its operand.
        return *results, None, None, None


def _by_formula(
    operands: Sequence[Any], loss: Loss, gradient: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """See Note [Backward by formula]."""
    records = torch.is_grad_enabled()
    with torch.enable_grad():
        wide: list[Any] = [t if t is None else t.to(torch.float32, copy=True) for t in operands]
        weight = None if loss.weight is None else loss.weight.float()
        result = dataclasses.replace(loss, weight=weight).of(F.linear(*wide))
    needed = [each for each, is_needed in zip(wide, needs, strict=True) if is_needed]
    found = iter(torch.autograd.grad(result, needed, gradient, create_graph=records))
    return [next(found) if is_needed else None for is_needed in needs]


@marks.passes_through
def _linear_cross_entropy(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and (result := _try_chunks(*args, **kwargs)) is not None:
        return result
    return original(*args, **kwargs)


@marks.starts_no_graph
def _try_chunks(*args: Any, **kwargs: Any) -> Tensor | None:
    names = ("input", "linear_weight", "target")
    given = dict(zip(names, args, strict=False)) | {
        k: v for k, v in kwargs.items() if v is not None
    }
    given.pop("options", None)  # They say how torch itself would make chunks.
    rows, weight, bias = (given.pop(name, None) for name in (*names[:2], "linear_bias"))
    known = {field.name for field in dataclasses.fields(Loss)}
    tensors = (rows, weight, given.get("target"))
    if len(args) > 3 or given.keys() - known or not all(isinstance(t, Tensor) for t in tensors):
        return None
    loss = Loss(**given)
    return linear_loss(rows, weight, bias, loss) if is_ordinary(rows, weight, bias, loss) else None


def install() -> None:
    wrappers = {"linear_cross_entropy": _linear_cross_entropy}
    patching.install(table.LINEAR_LOSS, lambda: wrappers, lambda *_: False)
