"""Diagnoses the first batch that loss scaling cannot cure.

The script's loss is no function that could be called again. So each call of a model is recorded
with the gradients that reach its outputs, and `mezzo.diagnose` repeats that call on a copy.
"""

import collections
import copy
import dataclasses
import functools
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from mezzo._casting.ambient import ambient
from mezzo._casting.roots import inner_module, modules_in, root_of, weights_in
from mezzo._config.loss_scale import LossScale
from mezzo._config.policy import Policy
from mezzo._core import Dtype
from mezzo._diagnose import diagnose
from mezzo._diagnose.report import Diagnosis
from mezzo._extension import native, outside_regions
from mezzo.amp._summary import tally

_FLOOR = LossScale().min_scale
_MOST_CALLS = 16  # Each keeps its inputs alive.


@dataclasses.dataclass
class Call:
    root: nn.Module  # The whole model, from which scopes start.
    part: nn.Module  # What was called.
    inputs: Any
    dtype: Dtype
    gpus: list[int]
    random_states: list[Tensor]
    gradients: dict[int, Tensor] = dataclasses.field(default_factory=dict)  # By output.
    is_spent: bool = False  # Whether a backward pass has gone through it.

    def keep(self, index: int, gradient: Tensor | None) -> None:
        self.is_spent = True
        if gradient is not None:
            self.gradients[index] = gradient.detach()

    def loss(self, scale: float, part: nn.Module, _: nn.Module) -> Tensor:
        """Gives each output the gradient that it had. It is 1, unless an output is broken."""
        torch.set_rng_state(self.random_states[0])
        for gpu, state in zip(self.gpus, self.random_states[1:], strict=True):
            torch.cuda.set_rng_state(state, gpu)
        args, kwargs = _copied(self.inputs)
        outputs = _results_in(part(*args, **kwargs))
        known = {i: g.float() / scale for i, g in self.gradients.items() if g.isfinite().all()}
        gradients = known or _made_up_gradients(outputs)
        terms = ((outputs[i].float() * g).masked_fill(g == 0, 0) for i, g in gradients.items())
        total = torch.stack([term.sum() for term in terms]).sum()
        return total - total.detach() + 1


def _copied(inputs: Any) -> Any:
    return tree_map_only(Tensor, lambda each: each.detach().clone(), inputs)


def _results_in(output: Any) -> list[Tensor]:
    if dataclasses.is_dataclass(output) and not isinstance(output, dict):
        output = vars(output)
    tensors = (each for each in tree_leaves(output) if isinstance(each, Tensor))
    return [each for each in tensors if each.requires_grad and native.is_plain(each)]


def _made_up_gradients(outputs: list[Tensor]) -> dict[int, Tensor]:
    """A lone number among the outputs is taken to be the loss."""
    losses = {i: torch.ones_like(each) for i, each in enumerate(outputs) if each.ndim == 0}
    source = torch.Generator().manual_seed(0)
    return losses or {
        i: torch.randn(each.shape, generator=source, device="cpu").to(each.device) / each.numel()
        for i, each in enumerate(outputs)
    }


class Witness:
    def __init__(self) -> None:
        self.report: Path | None = None
        self._calls: collections.deque[Call] = collections.deque(maxlen=_MOST_CALLS)
        self._first = threading.Lock()  # Taken for good by the batch that gets the report.
        self._suspect_scale = 1.0  # An overflow at a higher one is a scaler's daily business.

    @property
    def is_waiting(self) -> bool:
        return self.report is not None and not self._first.locked()

    def before(self, model: nn.Module, args: Any, kwargs: Any) -> Call | None:
        region = native.current_region()
        is_repeated = torch._C._current_graph_task_id() >= 0
        is_transformed = torch._C._are_functorch_transforms_active()
        if not self.is_waiting or region is None or is_repeated or is_transformed:
            return None
        gpus = sorted({weight.device.index for weight in weights_in(model) if weight.is_cuda})
        states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
        inputs = outside_regions(_copied, (args, kwargs))
        return Call(root_of(model), inner_module(model), inputs, region.dtype, gpus, states)

    def after(self, call: Call, output: Any) -> None:
        results = _results_in(output)
        if not results:
            return
        for earlier in list(self._calls)[:-1]:
            earlier.gradients.clear()  # Those of logits are large.
        self._calls.append(call)
        # Minus infinity is how a mask looks.
        if not all(each.lt(torch.inf).all() for each in results if each.is_floating_point()):
            self._diagnose([call], 1, "a model's output was not finite")
            return
        for index, result in enumerate(results):
            if result.grad_fn is not None:
                result.register_hook(functools.partial(call.keep, index))

    def before_backward(self, losses: list[Any]) -> None:
        tensors = (each for each in losses if isinstance(each, Tensor))
        if self.is_waiting and not all(each.isfinite().all() for each in tensors):
            self._diagnose(list(self._calls), 1, "the loss was not finite")

    def after_step(
        self, *, skipped: bool, scale: float, can_fall: bool = True, hooks_see_scale: bool = True
    ) -> None:
        if self.is_waiting and skipped and scale <= self._suspect_scale:
            cause = f"the gradients overflowed at the loss scale {scale:g}"
            may_fall = can_fall and scale > _FLOOR
            self._diagnose(list(self._calls), scale if hooks_see_scale else 1, cause, may_fall)
        waiting = [call for call in self._calls if not call.is_spent]
        self.forget_calls()
        self._calls.extend(waiting)

    def forget_calls(self) -> None:
        self._calls.clear()

    def _diagnose(
        self, calls: list[Call], scale: float, cause: str, may_fall: bool = False
    ) -> None:
        """Whatever goes wrong in here, the script goes on."""
        if self.report is None or not self._first.acquire(blocking=False):
            return
        self.forget_calls()
        policy = ambient.policy
        try:
            with ambient.paused():
                diagnosis = outside_regions(_first_finding, calls, scale, policy)
            if may_fall and _needs_only_a_scale(diagnosis, policy):
                self._suspect_scale = _FLOOR
                self._first.release()
                return
            diagnosis.save_html(self.report)
            diagnosis.policy.save(self.report.with_suffix(".toml"))
        except Exception as error:
            warnings.warn(f"{cause}, but mezzo could not diagnose it: {error}", stacklevel=1)
            return
        files = f"{self.report} and the policy {self.report.with_suffix('.toml')}"
        tally.diagnosis = f"; the diagnosis is in {files}"
        verdict = (
            "" if diagnosis.findings else "The model is sound, so look at the loss's own code. "
        )
        sys.stderr.write(f"mezzo: {cause}. {verdict}The diagnosis is in {files}.\n")


def _needs_only_a_scale(diagnosis: Diagnosis, given: Policy | None) -> bool:
    scales = diagnosis.loss_scales
    fits = scales is not None and _FLOOR <= scales[1] < 1
    return fits and diagnosis.passed and diagnosis.policy == given


def _detached_attributes(root: nn.Module) -> dict[int, Any]:
    """`deepcopy` refuses the results of a pass that a module has kept, as `weight_norm` does."""
    kept = tree_leaves([vars(module) for module in modules_in(root)])
    return {id(each): each.detach().clone() for each in kept if getattr(each, "grad_fn", None)}


def _first_finding(calls: list[Call], scale: float, policy: Policy | None) -> Diagnosis:
    if not calls:
        raise ValueError(
            "it saw no call of a model in 16 bits. It cannot look into a function under "
            "torch.compile, and a script without autocast needs --dtype"
        )
    for call in reversed(calls):
        # The script's own model is in the middle of a step, and DDP may be waiting for it.
        model, part = copy.deepcopy((call.root, call.part), _detached_attributes(call.root))
        with torch.random.fork_rng(call.gpus), torch.enable_grad():
            loss = functools.partial(call.loss, scale, part)
            diagnosis = diagnose(model, loss, dtype=call.dtype.name, policy=policy)
        if diagnosis.findings:
            break
    return diagnosis


witness = Witness()
