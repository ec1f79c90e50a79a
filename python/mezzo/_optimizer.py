"""Takes over `step` and `zero_grad` of an optimizer, which otherwise stays the user's."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from mezzo import _general_step, _model, _optimizer_checkpoint, _weights
from mezzo._extension import native
from mezzo._settings import Settings

_ATTRIBUTE = "_mezzo"
T = TypeVar("T")


def listed(given: Any, kind: type[T], argument: str) -> list[T]:
    """One `kind`, or a list or tuple of them, as a list without repeats."""
    items = list(given) if isinstance(given, list | tuple) else [given]
    wrong = [type(item).__name__ for item in items if not isinstance(item, kind)]
    if wrong or not items:
        got = wrong[0] if wrong else "an empty list"
        raise TypeError(f"{argument} must be a torch {kind.__name__} or a list of them, not {got}")
    return list(dict.fromkeys(items))


def weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class OptimizerState:
    """One member of a `native.StepControl`. It refers weakly to its optimizer, which owns it."""

    def __init__(
        self, optimizer: Optimizer, control: native.StepControl, member: int, settings: Settings
    ) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.control = control
        self.member = member
        self.settings = settings
        self.peers: list[weakref.ref[Optimizer]] = []  # All the members, this one too.
        self.parameters: list[native.Parameter] = []
        # Where each meta weight was, because giving a model memory replaces its parameters.
        self.meta_homes: dict[torch.Tensor, list[tuple[nn.Module, str]]] = {}
        own_step = optimizer.__dict__.get("step")
        self._own_step = None if hasattr(own_step, "_wrapped_by_lr_sched") else own_step

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        if optimizer is None:
            raise ReferenceError(
                "this method has outlived its optimizer; keep the optimizer itself"
            )
        return optimizer

    def synchronize(self) -> None:
        """Groups may have been added, and weights thawed or moved, since the last call."""
        for reference in self.peers:
            if (peer := reference()) is not None:
                state_of(peer).take_parameters()

    def take_parameters(self) -> None:
        if self._optimizer() is None:
            return
        if self.meta_homes:
            self._replace_meta_weights()
        weights = weights_of(self.optimizer)
        known = self.parameters
        if len(known) != len(weights) or not all(map(native.Parameter.is_of, known, weights)):
            self.parameters = [_weights.parameter_of(w, self.settings.exact) for w in weights]
        self.control.set_parameters(self.member, self.parameters)

    def _replace_meta_weights(self) -> None:
        successors = {}
        for old, homes in self.meta_homes.items():
            new, *others = (getattr(module, name) for module, name in homes)
            if any(other is not new for other in others):
                raise ValueError(
                    f"a weight of shape {tuple(old.shape)} was tied on the meta device, but "
                    f"to_empty has untied it; tie it again, as with model.tie_weights()"
                )
            successors[old] = new
        for group in self.optimizer.param_groups:
            group["params"][:] = [successors.get(old, old) for old in group["params"]]
        self.meta_homes = {
            new: self.meta_homes[old] for old, new in successors.items() if new.is_meta
        }

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        optimizer = self.optimizer
        self.synchronize()
        if closure is not None and _general_step.may_reevaluate(optimizer):
            loss = _general_step.step_with_closure(self, closure, kwargs)
        else:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            verdict = self.control.judge(self.member)
            if verdict.finite and not kwargs and self._can_fuse():
                self.control.fused_step(self.member, verdict, optimizer, type(optimizer) is not SGD)
            elif verdict.finite:
                result = _general_step.step(self, verdict, kwargs)
                loss = result if closure is None else loss
        self.control.finish(self.member)
        return loss

    def _can_fuse(self) -> bool:
        optimizer = self.optimizer
        return (
            type(optimizer) in {SGD, Adam, AdamW}  # A subclass may have changed the rule.
            and self._own_step is None
            and not any(
                g.get("differentiable") or g.get("capturable") for g in optimizer.param_groups
            )
            and self.control.can_fuse(self.member)
        )

    def original_step(self, *args: Any, **kwargs: Any) -> Any:
        """The optimizer's own step, without its hooks, which run around mezzo's."""
        if self._own_step is not None:
            return self._own_step(*args, **kwargs)
        step: Any = type(self.optimizer).step
        return (step.__wrapped__ if hasattr(step, "hooked") else step)(
            self.optimizer, *args, **kwargs
        )


def find_state(optimizer: Optimizer) -> OptimizerState | None:
    return optimizer.__dict__.get(_ATTRIBUTE)


def state_of(optimizer: Optimizer) -> OptimizerState:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch Optimizer, but got {type(optimizer).__name__}")
    state = find_state(optimizer)
    if state is None:
        raise ValueError(
            f"this {type(optimizer).__name__} optimizer is not initialized; "
            f"call mezzo.initialize(model, optimizer) first"
        )
    return state


def attach(optimizers: list[Optimizer], modules: list[nn.Module], settings: Settings) -> None:
    control = native.StepControl(settings.options(), len(optimizers))
    models = _model.models_among(modules)
    for model in models:
        control.add_backup(model.backup)
    meta_homes: dict[torch.Tensor, list[tuple[nn.Module, str]]] = {}
    for module in modules:
        for name, weight in _weights.own_weights(module).items():
            if weight.is_meta:
                meta_homes.setdefault(weight, []).append((module, name))
    for member, optimizer in enumerate(optimizers):
        state = OptimizerState(optimizer, control, member, settings)
        state.peers = [weakref.ref(peer) for peer in optimizers]
        state.meta_homes = {w: meta_homes[w] for w in weights_of(optimizer) if w in meta_homes}
        _take_over(optimizer, state)
        for model in models:
            model.optimizers.add(state)
    state_of(optimizers[0]).synchronize()


@Optimizer.profile_hook_step
def _step_between_hooks(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    return state_of(optimizer).step(*args, **kwargs)


def _refuse_copy() -> NoReturn:
    raise TypeError(
        "an initialized optimizer cannot be pickled or copied whole, because the copy would lose "
        "its masters and its loss scale; save or copy optimizer.state_dict()"
    )


def _take_over(optimizer: Optimizer, state: OptimizerState) -> None:
    own_zero_grad = optimizer.__dict__.get("zero_grad")

    def step(*args: Any, **kwargs: Any) -> Any:
        # A skipped step counts too, so that a scheduler does not warn about the order of calls.
        state.optimizer.__dict__["_opt_called"] = True
        return _step_between_hooks(state.optimizer, *args, **kwargs)

    def zero_grad(*args: Any, **kwargs: Any) -> None:
        optimizer = state.optimizer
        (own_zero_grad or type(optimizer).zero_grad.__get__(optimizer))(*args, **kwargs)
        state.control.forget_gradients(state.member)

    step.__dict__["_wrapped_by_lr_sched"] = True
    optimizer.__dict__.update(
        {_ATTRIBUTE: state, "step": step, "zero_grad": zero_grad, "__getstate__": _refuse_copy}
    )
    _optimizer_checkpoint.attach(state)
