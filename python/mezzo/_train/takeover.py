"""Takes over `step`, `zero_grad` and the checkpoint of an optimizer."""

import collections
import inspect
import weakref
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from mezzo._compat import marks, patching, table
from mezzo._config.settings import Settings
from mezzo._extension import native
from mezzo._masters.gradient_hooks import watch_hooks
from mezzo._masters.weights import own_weights, weights_of
from mezzo._modules.state import ModelState, models_among
from mezzo._optim import checkpoint
from mezzo._optim.clipping import guard_clipping
from mezzo._optim.outsiders import Bystanders
from mezzo._optim.state import ATTRIBUTE, OptimizerState, state_of
from mezzo._optim.view import take_step
from mezzo._parallel import STRATEGIES
from mezzo._parallel.ranks import Ranks

_HOOK_TABLES = [
    f"_optimizer_{event}_{when}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
]
# If it is set, a GradScaler leaves the unscaling to the optimizer's own fused kernel.
_TAKES_SCALE = "_step_supports_amp_scaling"
_REPLACED = {_TAKES_SCALE, *map(patching.attribute_in, table.OPTIMIZERS.object_patches)}


def require_attachable(optimizer: Optimizer, settings: Settings) -> None:
    """For an optimizer that is about to be taken over. Changes nothing."""
    if _is_bare_wrapper(optimizer) and settings.narrows_weights:
        raise ValueError(
            f"the {type(optimizer).__name__} optimizer does not call Optimizer.__init__, as is "
            f"usual for one that wraps another, whose state would be rounded to 16 bits at "
            f'{settings.opt_level}; pass opt_level="O1", or use the inner optimizer alone'
        )
    for strategy in STRATEGIES:
        strategy.check_optimizer(optimizer, settings)
    if settings.opt_level == "O2":
        checkpoint.warn_of_early_load(optimizer, settings.dtype)


def _is_bare_wrapper(optimizer: Optimizer) -> bool:
    return not all(hasattr(optimizer, name) for name in _HOOK_TABLES)


def attach_optimizers(
    optimizers: list[Optimizer], modules: list[nn.Module], settings: Settings
) -> None:
    control = native.StepControl(settings.options(), len(optimizers))
    ranks, bystanders = Ranks(control), Bystanders(control)
    meta_homes: dict[torch.Tensor, list[tuple[Any, str]]] = {}
    for module in modules:
        for name, weight in own_weights(module).items():
            if weight.is_meta:
                meta_homes.setdefault(weight, []).append((module, name))
    for strategy in STRATEGIES:
        strategy.install()
        meta_homes |= {w: [home] for w, home in strategy.homes_of(modules).items() if w.is_meta}
    for member, optimizer in enumerate(optimizers):
        for strategy in STRATEGIES:
            strategy.attach_optimizer(optimizer)
        state = OptimizerState(optimizer, control, member, settings, ranks, bystanders)
        state.peers = [weakref.ref(peer) for peer in optimizers]
        state.meta_homes = {w: meta_homes[w] for w in weights_of(optimizer) if w in meta_homes}
        _take_over(optimizer, state)
    connect_models(optimizers, models_among(modules))


def connect_models(optimizers: list[Optimizer], models: list[ModelState]) -> None:
    """Tells optimizers that share a control, and the models that they train, of each other."""
    states = [state_of(optimizer) for optimizer in optimizers]
    for model in models:
        if states[0] not in model.optimizers:
            states[0].control.add_backup(model.backup)
        model.optimizers.update(states)
    states[0].synchronize()


@Optimizer.profile_hook_step
def _step_between_hooks(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    return take_step(state_of(optimizer), *args, **kwargs)


def _refuse_copy() -> NoReturn:
    raise TypeError(
        "an initialized optimizer cannot be pickled or copied whole, because the copy would lose "
        "its masters and its loss scale; save or copy optimizer.state_dict()"
    )


def _take_over(optimizer: Optimizer, state: OptimizerState) -> None:
    state.replaced = {name: vars(optimizer)[name] for name in _REPLACED & vars(optimizer).keys()}
    own_zero_grad = state.replaced.get("zero_grad")
    if _is_bare_wrapper(optimizer):
        for name in _HOOK_TABLES:
            setattr(optimizer, name, getattr(optimizer, name, collections.OrderedDict()))

    @marks.breaks_graph
    def step(*args: Any, **kwargs: Any) -> Any:
        # A skipped step counts too, so that a scheduler does not warn about the order of calls.
        state.optimizer.__dict__["_opt_called"] = True
        return _step_between_hooks(state.optimizer, *args, **kwargs)

    @marks.breaks_graph
    def zero_grad(*args: Any, **kwargs: Any) -> None:
        optimizer = state.optimizer
        state.control.note_clearing(state.member)
        (own_zero_grad or type(optimizer).zero_grad.__get__(optimizer))(*args, **kwargs)
        state.forget_gradients()

    # Accelerate, for one, looks up which arguments it may pass.
    zero_grad.__dict__["__signature__"] = inspect.signature(optimizer.zero_grad)
    step.__dict__["__signature__"] = inspect.signature(
        state.replaced_step or type(optimizer).step.__get__(optimizer)
    )
    step.__dict__["_wrapped_by_lr_sched"] = True
    vars(optimizer)[ATTRIBUTE] = state
    methods: dict[str, object] = {
        "step": step,
        "zero_grad": zero_grad,
        "load_state_dict": checkpoint.attach(state),
        "__getstate__": _refuse_copy,
    }
    patching.patch_object(table.OPTIMIZERS, optimizer, methods)
    vars(optimizer)[_TAKES_SCALE] = False
    if state.control.scales:
        guard_clipping()
        watch_hooks()


def give_back(state: OptimizerState) -> None:
    """Undoes the takeover, but for the hooks."""
    optimizer = state.optimizer
    for name in {ATTRIBUTE, *_REPLACED}:
        vars(optimizer).pop(name, None)
    vars(optimizer).update(state.replaced)
    for group in optimizer.param_groups:
        group.pop(checkpoint.KEY, None)
