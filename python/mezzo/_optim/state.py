"""Takes over `step` and `zero_grad` of an optimizer, which otherwise stays the user's."""

import collections
import contextlib
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import distributed, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from mezzo._config.settings import Settings
from mezzo._extension import native
from mezzo._masters import weights as _weights
from mezzo._modules import state as _model
from mezzo._optim import checkpoint as _optimizer_checkpoint
from mezzo._optim import rules as _fused_step
from mezzo._optim import view as _general_step
from mezzo._parallel import ddp as _replicas
from mezzo._parallel import fsdp as _shards
from mezzo._parallel import zero as _zero
from mezzo._parallel.ranks import Ranks

_ATTRIBUTE = "_mezzo"
_WRAPPERS = frozenset({"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"})
_HOOKED_EVENTS = ("step", "state_dict", "load_state_dict")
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


def require_attachable(optimizer: Optimizer, settings: Settings) -> None:
    """For an optimizer that is about to be taken over. Changes nothing."""
    if _is_bare_wrapper(optimizer) and settings.opt_level in {"O2", "O3"}:
        raise ValueError(
            f"the {type(optimizer).__name__} optimizer does not call Optimizer.__init__, as is "
            f"usual for one that wraps another, whose state would be rounded to 16 bits at "
            f'{settings.opt_level}; pass opt_level="O1", or use the inner optimizer alone'
        )
    if _zero.is_zero(optimizer):
        _zero.require_supported(optimizer, settings)
    _shards.require_in_use(weights_of(optimizer))
    if settings.opt_level == "O2":
        _optimizer_checkpoint.warn_of_early_load(optimizer, settings.dtype)


def _is_bare_wrapper(optimizer: Optimizer) -> bool:
    return not hasattr(optimizer, "_optimizer_step_pre_hooks")


def _is_stock(optimizer: Optimizer) -> bool:
    """Whether its step is that of SGD or Adam. A subclass may have changed the rule."""
    claim = vars(type(optimizer)).get("_steps_as_base")  # Not inherited, for the same reason.
    return type(optimizer) in {SGD, Adam, AdamW} or (claim is not None and claim(optimizer))


def may_reevaluate(optimizer: Optimizer) -> bool:
    updater = _zero.updater_of(optimizer)
    return _general_step.may_reevaluate(updater) and not _is_stock(updater)


class OptimizerState:
    """One member of a `native.StepControl`. It refers weakly to its optimizer, which owns it."""

    def __init__(
        self,
        optimizer: Optimizer,
        control: native.StepControl,
        member: int,
        settings: Settings,
        ranks: Ranks,
    ) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.control = control
        self.member = member
        self.settings = settings
        self.peers: list[weakref.ref[Optimizer]] = []  # All the members, this one too.
        self.ranks = ranks
        self.weights: list[torch.Tensor] = []  # What the optimizer holds.
        self.parameters: list[native.Parameter] = []  # Of each weight, or of its local part.
        self.shards: list[tuple[torch.Tensor, native.Parameter]] = []
        # Where each meta weight was, because giving a model memory replaces its parameters.
        self.meta_homes: dict[torch.Tensor, list[tuple[Any, str]]] = {}
        own_step = _zero.updater_of(optimizer).__dict__.get("step")
        self._own_step = None if hasattr(own_step, "_wrapped_by_lr_sched") else own_step

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        if optimizer is None:
            raise ReferenceError(
                "this method has outlived its optimizer; keep the optimizer itself"
            )
        return optimizer

    @property
    def updater(self) -> Optimizer:
        return _zero.updater_of(self.optimizer)

    def own_indices(self) -> list[int]:
        """The numbers of the parameters that this process updates, in the updater's order."""
        if self.updater is self.optimizer:
            return list(range(len(self.weights)))
        indices = {weight: index for index, weight in enumerate(self.weights)}
        return [indices[weight] for weight in weights_of(self.updater)]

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
        local = list(map(_weights.local_part, weights)) if self.shards else weights
        if not self.control.renew_parameters(self.member, local):
            self._take(weights)
        if distributed.is_available() and distributed.is_initialized():
            self._meet_other_ranks()

    def _take(self, weights: list[torch.Tensor]) -> None:
        names = {w: p.name for w, p in zip(self.weights, self.parameters, strict=True)}
        self.weights = weights
        self.parameters = [_weights.parameter_of(w, self.settings.exact) for w in weights]
        pairs = zip(weights, self.parameters, strict=True)
        self.shards = [pair for pair in pairs if _weights.is_sharded(pair[0])]
        for weight, parameter in self.shards:
            parameter.name = parameter.name or names.get(weight, "")
        self.ranks.set_shards(self.member, self.shards)
        self.control.set_parameters(self.member, self.parameters)

    def _meet_other_ranks(self) -> None:
        _shards.require_in_use(self.weights)
        self.localize_gradients()
        if _zero.is_zero(self.optimizer):
            self.ranks.add_group(vars(self.optimizer)["process_group"], self.weights[0].device)
        for wrapper, replica in _replicas.wrappers_of(self.weights).items():
            _replicas.serve(wrapper, self)
            self.ranks.add_replica(replica, wrapper.process_group, wrapper.device)

    def localize_gradients(self) -> None:
        for weight, parameter in self.shards:
            _shards.localize_gradient(weight, parameter)

    def forget_gradients(self) -> None:
        self.localize_gradients()
        self.control.forget_gradients(self.member)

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
        self.synchronize()
        with _zero.stepping(self) if _zero.is_zero(self.optimizer) else contextlib.nullcontext():
            loss = self._update(closure, kwargs)
        self.control.end_step(self.member)
        return loss

    def _update(self, closure: Callable[[], Any] | None, kwargs: dict[str, Any]) -> Any:
        if closure is not None and may_reevaluate(self.optimizer):
            return _general_step.step_with_closure(self, closure, kwargs)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            self.localize_gradients()
        fuses = not kwargs and self._can_fuse()
        check = self.control.check_gradients(self.member, self.ranks.measure(), may_defer=fuses)
        if check.finite and fuses:
            _fused_step.step(self, check)
        elif check.finite:
            result = _general_step.step(self, check, kwargs)
            loss = result if closure is None else loss
        return loss

    def _can_fuse(self) -> bool:
        optimizer = self.updater
        return (
            _is_stock(optimizer)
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
        step: Any = type(self.updater).step
        return (step.__wrapped__ if hasattr(step, "hooked") else step)(
            self.updater, *args, **kwargs
        )


def find_state(optimizer: Optimizer) -> OptimizerState | None:
    return optimizer.__dict__.get(_ATTRIBUTE)


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside the wrappers of Accelerate, Lightning and Fabric."""
    while any(cls.__name__ in _WRAPPERS for cls in type(optimizer).__mro__):
        optimizer = optimizer.optimizer  # type: ignore[attr-defined]
    return optimizer


def state_of(optimizer: Optimizer) -> OptimizerState:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch Optimizer, but got {type(optimizer).__name__}")
    state = find_state(optimizer) or find_state(unwrapped(optimizer))
    if state is None:
        raise ValueError(
            f"this {type(optimizer).__name__} optimizer is not initialized; "
            f"call mezzo.initialize(model, optimizer) first"
        )
    return state


def attach(optimizers: list[Optimizer], modules: list[nn.Module], settings: Settings) -> None:
    control = native.StepControl(settings.options(), len(optimizers))
    ranks = Ranks(control)
    meta_homes: dict[torch.Tensor, list[tuple[Any, str]]] = {}
    for module in modules:
        for name, weight in _weights.own_weights(module).items():
            if weight.is_meta:
                meta_homes.setdefault(weight, []).append((module, name))
    meta_homes |= {w: [home] for w, home in _shards.homes_of(modules).items() if w.is_meta}
    for member, optimizer in enumerate(optimizers):
        _replicas.watch_wrappers(weights_of(optimizer))
        state = OptimizerState(optimizer, control, member, settings, ranks)
        state.peers = [weakref.ref(peer) for peer in optimizers]
        state.meta_homes = {w: meta_homes[w] for w in weights_of(optimizer) if w in meta_homes}
        _take_over(optimizer, state)
    follow(optimizers, _model.models_among(modules))


def follow(optimizers: list[Optimizer], models: list[_model.ModelState]) -> None:
    """Tells optimizers that share a control, and the models that they train, of each other."""
    states = [state_of(optimizer) for optimizer in optimizers]
    for model in models:
        if states[0] not in model.optimizers:
            states[0].control.add_backup(model.backup)
        model.optimizers.update(states)
    states[0].synchronize()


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
    if _is_bare_wrapper(optimizer):
        for event, when in itertools.product(_HOOKED_EVENTS, ("pre", "post")):
            setattr(optimizer, f"_optimizer_{event}_{when}_hooks", collections.OrderedDict())

    def step(*args: Any, **kwargs: Any) -> Any:
        # A skipped step counts too, so that a scheduler does not warn about the order of calls.
        state.optimizer.__dict__["_opt_called"] = True
        return _step_between_hooks(state.optimizer, *args, **kwargs)

    def zero_grad(*args: Any, **kwargs: Any) -> None:
        optimizer = state.optimizer
        (own_zero_grad or type(optimizer).zero_grad.__get__(optimizer))(*args, **kwargs)
        state.forget_gradients()

    # Accelerate, for one, looks up which arguments it may pass.
    zero_grad.__dict__["__signature__"] = inspect.signature(optimizer.zero_grad)
    step.__dict__["__signature__"] = inspect.signature(
        state._own_step or type(optimizer).step.__get__(optimizer)
    )
    step.__dict__["_wrapped_by_lr_sched"] = True
    optimizer.__dict__.update(
        {_ATTRIBUTE: state, "step": step, "zero_grad": zero_grad, "__getstate__": _refuse_copy}
    )
    _optimizer_checkpoint.attach(state)
