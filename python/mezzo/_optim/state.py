"""What mezzo knows of an optimizer, which otherwise stays the user's."""

import contextlib
import weakref
from typing import Any

import torch
from torch import distributed
from torch.optim import Optimizer

from mezzo._compat import marks
from mezzo._config.settings import Settings
from mezzo._extension import NARROW, native
from mezzo._masters.gradient_hooks import adapt_hooks
from mezzo._masters.weights import is_sharded, local_part, parameter_of, weights_of
from mezzo._optim.outsiders import Bystanders
from mezzo._parallel import STRATEGIES
from mezzo._parallel.ranks import Ranks

ATTRIBUTE = "_mezzo"
_WRAPPERS = frozenset({"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"})


class OptimizerState:
    """One member of a `native.StepControl`. It refers weakly to its optimizer, which owns it."""

    def __init__(
        self,
        optimizer: Optimizer,
        control: native.StepControl,
        member: int,
        settings: Settings,
        ranks: Ranks,
        bystanders: Bystanders,
    ) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.control = control
        self.member = member
        self.settings = settings
        self.peers: list[weakref.ref[Optimizer]] = []  # All the members, this one too.
        self.ranks = ranks
        self.bystanders = bystanders
        self.replaced: dict[str, Any] = {}  # The attributes that the takeover has overwritten.
        self._first_called: int | None = None  # The id of a module, since the last step.
        self.weights: list[torch.Tensor] = []  # What the optimizer holds.
        self.parameters: list[native.Parameter] = []  # Of each weight, or of its local part.
        self.shards: list[tuple[torch.Tensor, native.Parameter]] = []
        # Where each meta weight was, because giving a model memory replaces its parameters.
        self.meta_homes: dict[torch.Tensor, list[tuple[Any, str]]] = {}
        step = self.local_optimizer.__dict__.get("step")
        # What the instance had in place of its class's, unless that only counts calls.
        self.replaced_step = None if hasattr(step, "_wrapped_by_lr_sched") else step

    @property
    def is_alive(self) -> bool:
        return self._optimizer() is not None

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        if optimizer is None:
            raise ReferenceError(
                "this method has outlived its optimizer; keep the optimizer itself"
            )
        return optimizer

    @property
    def local_optimizer(self) -> Optimizer:
        """The optimizer that has the rule and the state for this process's weights."""
        optimizer = self.optimizer
        for strategy in STRATEGIES:
            optimizer = strategy.local_optimizer(optimizer)
        return optimizer

    def local_indices(self) -> list[int]:
        """The numbers of the parameters that `local_optimizer` holds, in its order."""
        if self.local_optimizer is self.optimizer:
            return list(range(len(self.weights)))
        indices = {weight: index for index, weight in enumerate(self.weights)}
        return [indices[weight] for weight in weights_of(self.local_optimizer)]

    @marks.breaks_graph
    def synchronize(self) -> None:
        """Groups may have been added, and weights thawed or moved, since the last call."""
        for reference in self.peers:
            if (peer := reference()) is not None and (state := find_state(peer)) is not None:
                state.take_parameters()

    def before_call(self, module: object) -> None:
        """A pass may call each layer directly, and one look at the weights will do."""
        if self._first_called in {None, id(module)}:
            self._first_called = id(module)
            self.take_parameters()

    def take_parameters(self) -> None:
        if not self.is_alive:
            return
        if self.meta_homes:
            self._replace_meta_weights()
        weights = weights_of(self.optimizer)
        local = list(map(local_part, weights)) if self.shards else weights
        if not self.control.renew_parameters(self.member, local):
            self._take(weights)
        for index in self.control.hooked_parameters(self.member):
            if self.control.scales or weights[index].dtype in NARROW:
                adapt_hooks(self.parameters[index])
        if distributed.is_available() and distributed.is_initialized():
            for strategy in STRATEGIES:
                strategy.join(self)

    def _take(self, weights: list[torch.Tensor]) -> None:
        names = {w: p.name for w, p in zip(self.weights, self.parameters, strict=True)}
        self.weights = weights
        self.parameters = [parameter_of(w, self.settings.exact) for w in weights]
        pairs = zip(weights, self.parameters, strict=True)
        self.shards = [pair for pair in pairs if is_sharded(pair[0])]
        for weight, parameter in self.shards:
            parameter.name = parameter.name or names.get(weight, "")
        self.ranks.set_shards(self.member, self.shards)
        self.control.set_parameters(self.member, self.parameters)
        vars(self.control)[str(self.member)] = self.parameters  # They keep their weights alive.

    def localize_gradients(self) -> None:
        for strategy in STRATEGIES:
            strategy.localize_gradients(self)

    def begin_passes(self) -> None:
        self._first_called = None

    def forget_gradients(self) -> None:
        self.begin_passes()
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

    def around_step(self) -> contextlib.AbstractContextManager[None]:
        contexts = (strategy.around_step(self) for strategy in STRATEGIES)
        return next(filter(None, contexts), contextlib.nullcontext())

    def original_step(self, *args: Any, **kwargs: Any) -> Any:
        """The optimizer's own step, without its hooks, which run around mezzo's."""
        if self.replaced_step is not None:
            return self.replaced_step(*args, **kwargs)
        step: Any = type(self.local_optimizer).step
        return (step.__wrapped__ if hasattr(step, "hooked") else step)(
            self.local_optimizer, *args, **kwargs
        )


def find_state(optimizer: Optimizer) -> OptimizerState | None:
    return optimizer.__dict__.get(ATTRIBUTE)


def inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside the wrappers of Accelerate, Lightning and Fabric."""
    while any(cls.__name__ in _WRAPPERS for cls in type(optimizer).__mro__):
        optimizer = optimizer.optimizer  # type: ignore[attr-defined]
    return optimizer


def state_of(optimizer: Optimizer) -> OptimizerState:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch Optimizer, but got {type(optimizer).__name__}")
    state = find_state(optimizer) or find_state(inner_optimizer(optimizer))
    if state is None:
        raise ValueError(
            f"this {type(optimizer).__name__} optimizer is not initialized; "
            f"call mezzo.initialize(model, optimizer) first"
        )
    return state
