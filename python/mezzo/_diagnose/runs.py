"""Runs a model once in fp32, and then in mixed precision against that."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from mezzo import _regions
from mezzo._config.loss_scale import LossScale
from mezzo._config.policy import Policy
from mezzo._core import Dtype
from mezzo._diagnose.original import Original
from mezzo._diagnose.record import FAMILIES, Call, Record, Site
from mezzo._extension import TORCH_DTYPES, native

LossFunction = Callable[[Any], torch.Tensor]

_DEFAULT_TOLERANCES = {Dtype.fp16: 0.01, Dtype.bf16: 0.05}
# The error of a parameter's gradient from which it counts as lost, however small that gradient is.
LOST = 0.1

# The ops whose slope jumps.
KINKS = frozenset(
    {op for op, family in FAMILIES.items() if family == "pool" and "max" in op}
    | {
        f"aten::{name}"
        for names in (
            "abs amax amin clamp clamp_max clamp_min clip hardshrink hardsigmoid hardswish",
            "hardtanh hinge_embedding_loss l1_loss leaky_relu margin_ranking_loss max maximum",
            "median min minimum multi_margin_loss prelu relu relu6 rnn_relu rrelu selu softshrink",
            "sort threshold topk triplet_margin_loss",
        )
        for name in names.split()
    }
)


class Errors(NamedTuple):
    """Relative L2 distances from fp32."""

    loss: float
    outputs: float  # The worst of them.
    gradients: float  # All of them as one vector.


class Scales(NamedTuple):
    """The powers of two between which some gradients fit the format."""

    lowest: float = 0
    highest: float = math.inf


@dataclasses.dataclass
class Run:
    record: Record
    narrow: set[Site]
    scale: float
    errors: Errors
    lost: list[Site]  # The weights whose gradients have underflowed.
    drowned: set[Site]  # Those whose gradients are zero but for rounding, like a key's bias.
    passed: bool = False


class Runner:
    def __init__(
        self,
        original: Original,
        loss_fn: LossFunction,
        dtype: Dtype,
        policy: Policy,
        tolerance: float | None,
    ) -> None:
        self.original, self.dtype, self._loss_fn = original, dtype, loss_fn
        self.format = torch.finfo(TORCH_DTYPES[dtype])
        self.runs = 0
        unscaled = LossScale(1, min_scale=1, max_scale=1)
        self.scaling = original.loss_scale or (LossScale() if dtype.has_narrow_range else unscaled)
        self._headroom = 1  # For gradients inside ops, which the trace does not show.
        self._run_reference(policy)
        self.tolerance = tolerance or _DEFAULT_TOLERANCES[dtype]
        self.gradient_tolerance = tolerance or self._with_room_for_kinks(self.tolerance)

    def _run_reference(self, policy: Policy) -> None:
        with self.original.with_copies(self.dtype.name, policy, mixed=False) as copies:
            self.reference = Record(copies.model_id, copies.weights, detailed=True)
            with self.reference.recording(), _all_in_fp32():
                with _regions.fp32():
                    self.loss, self._outputs = self._forward()
                _backward(self.loss, copies.weights.values())
        self.loss = self.loss.detach()
        self._gradients = {s: w.grad for s, w in copies.weights.items() if w.grad is not None}
        for site, value in self.reference.weights.items():
            value.summary = native.Summary(self.original.masters[site], has_masks=False)
            if site in self._gradients:
                value.gradient = native.Summary(self._gradients[site], has_masks=False)

    @property
    def has_gradients(self) -> bool:
        return bool(self._gradients)

    @functools.cached_property
    def calls(self) -> dict[Site, list[Call]]:
        """Those of the reference, with the sites in the order of their first calls."""
        calls: dict[Site, list[Call]] = {}
        for call in self.reference.calls.values():
            calls.setdefault(call.site, []).append(call)
        return calls

    @functools.cached_property
    def work(self) -> dict[Site, float]:
        return {site: sum(call.work for call in calls) for site, calls in self.calls.items()}

    @functools.cached_property
    def scales(self) -> dict[Site, Scales]:
        """For each site that has gradients, the loss scales at which it could have 16 bits."""
        values = {value for call in self.reference.calls.values() for value in call.values}
        fits = {v: self._scales_of(v.gradient) for v in values if v.gradient and v.gradient.largest}
        # A bias may have no gradient but for rounding. As a site of its own it can be excused.
        for bias in (v for v in self.reference.weights.values() if v in fits and len(v.shape) < 2):
            fits[bias] = Scales(0, fits[bias].highest)
        found = {
            site: [fits[value] for call in calls for value in call.values if value in fits]
            for site, calls in self.calls.items()
        }
        weights = self.reference.weights
        return {
            site: self._scales_of(weights[site].gradient) if site.is_weight else common_scales(each)
            for site, each in found.items()
            if each
        }

    def scales_in(self, run: Run) -> Scales:
        return common_scales(self.scales[s] for s in run.narrow - run.drowned if s in self.scales)

    def _scales_of(self, gradient: native.Summary | None) -> Scales:
        if gradient is None or gradient.largest == 0:
            return Scales()
        highest = math.floor(math.log2(self.format.max / gradient.largest))
        low, high = highest - 300, highest
        while low < high:
            middle = (low + high) // 2
            if gradient.underflow(self.dtype, 2.0**middle) > self.tolerance / 2:
                low = middle + 1
            else:
                high = middle
        return Scales(2.0**low, 2.0**highest)

    def _with_room_for_kinks(self, tolerance: float) -> float:
        """Rounding moves a share of a ReLU's inputs across zero, and so changes their gradients
        in full. That share grows with the depth, and in a small tensor one element is much.
        """
        calls = (call for call in self.reference.calls.values() if call.site.op in KINKS)
        sizes = [call.inputs[0].shape.numel() for call in calls if call.outputs[0].gradient]
        shares = (2 * self.format.eps * k**0.5 + 16 / max(n, 1) for k, n in enumerate(sizes, 1))
        return min(math.sqrt(tolerance**2 + sum(shares)), 0.75)

    def run(self, policy: Policy, *, detailed: bool) -> Run:
        """At the loss scale at which training would take its first step."""
        run = self._attempt(policy, detailed=detailed)
        only_backward = max(run.errors[:2]) <= self.tolerance and math.isinf(run.errors.gradients)
        if detailed and only_backward and self._headroom == 1:
            for headroom in (4, 256) if run.scale > self.scaling.min_scale else ():
                self._headroom = headroom
                if math.isfinite((again := self._attempt(policy, detailed=True)).errors.gradients):
                    return again
            self._headroom = 1
        return run

    def _attempt(self, policy: Policy, *, detailed: bool) -> Run:
        self.runs += 1
        with self.original.with_copies(self.dtype.name, policy, mixed=True) as copies:
            record = Record(copies.model_id, copies.weights, detailed=detailed)
            with record.recording():
                loss, outputs = self._forward()
                narrow = record.narrow_sites()
                fits = common_scales(self.scales[s] for s in narrow if s in self.scales).highest
                scale = min(fits, self.scaling.init_scale) / self._headroom
                scale = max(scale, self.scaling.min_scale)
                _backward(
                    loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale,
                    copies.weights.values(),
                )
        squares = {
            site: _squares(copies.weights[site].grad, scale, wanted)
            for site, wanted in self._gradients.items()
        }
        pairs = zip(outputs, self._outputs, strict=False)
        errors = Errors(
            self._loss_error(loss),
            max((_relative([_squares(a, 1, b, has_masks=True)]) for a, b in pairs), default=0),
            _relative(squares.values()),
        )
        drowned = {site for site, (_, own, wanted) in squares.items() if 4 * wanted < own}
        run = Run(record, narrow, scale, errors, [], drowned)
        if self.scales_in(run).lowest > scale:
            limit = max(self.gradient_tolerance, LOST)
            run.lost = [s for s in squares if s not in drowned and _relative([squares[s]]) > limit]
        within = max(errors[:2]) <= self.tolerance and errors.gradients <= self.gradient_tolerance
        run.passed = within and not run.lost
        return run

    def _loss_error(self, loss: torch.Tensor) -> float:
        """A sum whose terms cancel is measured against what such terms usually add up to."""
        difference, own, size = _squares(loss, 1, self.loss)
        last = next(c for c in reversed(self.reference.calls.values()) if not c.site.is_weight)
        if FAMILIES.get(last.site.op) in {"sum", "mean"} and last.inputs:
            size = max(size, last.inputs[0].sensitivity)
        return _relative([(difference, own, size)])

    def _forward(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        outputs: list[torch.Tensor] = []

        def keep(module: nn.Module, args: object, output: object) -> None:
            tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor))
            outputs.extend(t.detach().clone() for t in tensors if t.is_floating_point())

        with self.original.model.register_forward_hook(keep):
            loss = self._loss_fn(self.original.model)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            is_tensor = isinstance(loss, torch.Tensor)
            got = f"{loss.dtype} of shape {tuple(loss.shape)}" if is_tensor else type(loss).__name__
            raise TypeError(
                f"loss_fn must return the loss as a floating tensor of one element, but it "
                f"returned {got}; pass one such as lambda model: model(**batch).loss"
            )
        return loss, outputs


def common_scales(scales: Iterable[Scales]) -> Scales:
    lowest, highest = zip(Scales(), *scales, strict=True)
    return Scales(max(lowest), min(highest))


@contextlib.contextmanager
def _all_in_fp32() -> Iterator[None]:
    """Whatever regions the model or `loss_fn` enters."""

    @contextlib.contextmanager
    def region(*_: object) -> Iterator[None]:
        outer = native.enter_fp32()
        try:
            yield
        finally:
            outer.restore()

    outer, _regions.thread.diversion = _regions.thread.diversion, region
    try:
        yield
    finally:
        _regions.thread.diversion = outer


def _backward(loss: torch.Tensor, weights: Iterable[nn.Parameter]) -> None:
    """Gives gradients to `weights`, and leaves those of all other tensors as they are."""
    own = {weight for weight in weights if weight.requires_grad}
    if loss.grad_fn is None or not own:
        return
    nodes: set[Any] = {loss.grad_fn}
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        found = {node for node, _ in waiting.pop().next_functions if node is not None} - nodes
        nodes |= found
        waiting += found
    if not any("checkpoint" in node.name().lower() for node in nodes):
        loss.backward(inputs=list(own))
        return
    # A reentrant checkpoint runs only in a whole backward pass.
    with contextlib.ExitStack() as undo:
        for leaf in {node.variable for node in nodes if hasattr(node, "variable")} - own:
            undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        loss.backward()


def _squares(
    values: torch.Tensor | None, scale: float, wanted: torch.Tensor, *, has_masks: bool = False
) -> tuple[float, float, float]:
    """Of the difference, of `values` and of `wanted`."""
    if values is not None and values.shape != wanted.shape:
        return 0, 0, 0  # A selection, such as the boxes above a threshold, has nothing to match.
    values = torch.zeros_like(wanted) if values is None else values
    return native.distance(values, scale, wanted, has_masks)


def _relative(squares: Iterable[tuple[float, float, float]]) -> float:
    difference, _, size = map(sum, zip((0, 0, 0), *squares, strict=True))
    error = math.sqrt(difference / size if size else difference)
    return math.inf if math.isnan(error) else error
