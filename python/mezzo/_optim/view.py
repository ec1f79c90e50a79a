"""An optimizer as the driver of a step sees it. `src/torch/step/driver.h` explains each method."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mezzo._extension import native
from mezzo._masters.weights import is_sharded, local_part, sharded_like
from mezzo._optim.moments import is_coded
from mezzo._optim.muon import on_fast_products
from mezzo._optim.rules import descends_from_torch, may_reevaluate, rule_of
from mezzo._optim.state import OptimizerState


class _OverflowError(Exception):
    pass


class Fusion(NamedTuple):
    rule: str
    param_groups: list[dict[str, Any]]  # With None for a weight that another process updates.
    state: dict[torch.Tensor, Any]


def take_step(
    state: OptimizerState, /, closure: Callable[[], Any] | None = None, **kwargs: Any
) -> Any:
    """Returns what the optimizer's `step` would."""
    state.synchronize()
    state.begin_passes()
    view = OptimizerView(state, closure, kwargs)
    with state.around_step():
        native.take_step(view, state.control, state.member, state.ranks.measure())
    return view.loss


class OptimizerView:
    def __init__(
        self, state: OptimizerState, closure: Callable[[], Any] | None, kwargs: dict[str, Any]
    ) -> None:
        self._state = state
        self._optimizer = state.local_optimizer
        self._closure = closure
        self._kwargs = kwargs
        self._indices: list[int] | None = None
        self._local_entries: dict[torch.Tensor, Any] = {}
        self._stand_ins: Sequence[torch.Tensor] = ()
        self._saved: dict[torch.Tensor, Any] = {}
        self.loss: Any = None

    def evaluate(self) -> None:
        if self._closure is not None:
            with torch.enable_grad():
                self.loss = self._closure()
            self._state.localize_gradients()

    def reevaluates(self) -> bool:
        return self._closure is not None and may_reevaluate(self._optimizer)

    def local_parameters(self) -> list[int]:
        """Found once, because the optimizer holds other tensors during its own step."""
        if self._indices is None:
            self._indices = self._state.local_indices()
        return self._indices

    def _local_weights(self) -> list[torch.Tensor]:
        return [self._state.weights[index] for index in self.local_parameters()]

    def fusion(self) -> Fusion | None:
        state, optimizer = self._state, self._optimizer
        rule = rule_of(optimizer)
        if rule is None or self._kwargs or state.replaced_step is not None:
            return None
        if any(g.get("differentiable") or g.get("capturable") for g in optimizer.param_groups):
            return None
        if optimizer is state.optimizer and not state.shards:
            return Fusion(rule, optimizer.param_groups, optimizer.state)
        # In order: for a whole checkpoint, each rank gathers the moments in that of its own state.
        entries = self._local_entries = {
            weight: {
                key: local_part(value) for key, value in optimizer.state.get(weight, {}).items()
            }
            for weight in self._local_weights()
        }
        groups = [
            group
            | {"params": [weight if weight in entries else None for weight in group["params"]]}
            for group in state.optimizer.param_groups
        ]
        return Fusion(rule, groups, entries)

    def end_fusion(self) -> None:
        """The state of a shard is sharded too, so that a checkpoint can be cut anew."""
        for weight, entry in self._local_entries.items():
            for key, value in entry.items():
                stored = self._optimizer.state[weight]
                if value is not local_part(stored.get(key)):
                    is_local = key == "step" or is_coded(key, value)
                    stored[key] = value if is_local else sharded_like(weight, value)

    def swap_parameters(self, masters: Sequence[torch.Tensor]) -> None:
        tensors = []
        for weight, master in zip(self._local_weights(), masters, strict=True):
            # A shard has fp32 already, and its gradient has just been unscaled in place.
            tensors.append(weight if is_sharded(weight) else master)
            vars(tensors[-1]).update(vars(weight))  # Such as a multiplier of the learning rate.
        self._place_counters()
        self._stand_ins = tensors
        self._put_in_groups(self._local_weights(), tensors)

    def restore_parameters(self) -> None:
        if self._stand_ins:
            self._put_in_groups(self._stand_ins, self._local_weights())

    def _put_in_groups(self, olds: Sequence[torch.Tensor], news: Sequence[torch.Tensor]) -> None:
        """Wherever it is interrupted, nothing is lost, and it can be run again either way."""
        pairs, entries = zip(olds, news, strict=True), self._optimizer.state
        for group in self._optimizer.param_groups:
            places = group["params"]  # Changed in place: LBFGS keeps this very list.
            for index in range(len(places)):
                old, new = next(pairs)
                places[index] = new
                if new is not old and old in entries:
                    entries[new] = entries[old]
                    del entries[old]

    def _place_counters(self) -> None:
        """mezzo's fused step counts on the CPU, and torch's on the weight's device."""
        optimizer = self._optimizer
        for group in optimizer.param_groups if descends_from_torch(optimizer) else ():
            for weight in group["params"] if group.get("fused") or group.get("capturable") else ():
                entry = optimizer.state.get(weight, {})
                if isinstance(entry.get("step"), torch.Tensor):
                    entry["step"] = entry["step"].to(weight.device)

    def state_tensors(self) -> list[tuple[int, str, Any]]:
        """Another library's optimizer may have chosen the types of its state on purpose."""
        indices = self.local_parameters() if descends_from_torch(self._optimizer) else []
        return [
            (index, name, local_part(value))
            for index in indices
            for name, value in self._optimizer.state.get(self._state.weights[index], {}).items()
            if (isinstance(name, str) and isinstance(value, torch.Tensor)) or is_coded(name, value)
        ]

    def replace_state_tensor(self, index: int, name: str, tensor: torch.Tensor) -> None:
        weight = self._state.weights[index]
        self._optimizer.state[weight][name] = sharded_like(weight, tensor)

    def own_step(self, reevaluate: Callable[[], bool] | None) -> None:
        if reevaluate is None:
            result = self._original_step()
            self.loss = result if self._closure is None else self.loss
            return

        def closure() -> Any:
            if reevaluate is None:  # The optimizer has kept it past this step.
                self.evaluate()
            elif not reevaluate():
                raise _OverflowError
            return self.loss

        first_loss = self.loss
        try:
            self.loss = self._original_step(closure=closure)
        except _OverflowError:
            self.loss = first_loss
        finally:
            reevaluate = None

    def _original_step(self, **kwargs: Any) -> Any:
        with on_fast_products(self._optimizer):
            return self._state.original_step(**kwargs, **self._kwargs)

    def save_state(self) -> None:
        entries = self._optimizer.state
        self._saved = {weight: copy.deepcopy(entry) for weight, entry in entries.items()}

    def restore_state(self) -> None:
        self._optimizer.state.clear()
        self._optimizer.state.update(self._saved)
