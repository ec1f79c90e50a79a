"""Mixed precision for transformers' `Trainer` and for Accelerate.

Neither has an interface for another precision engine. But a `Trainer` does nearly all that matters
through its `Accelerator`, so `enable` replaces a few methods of those two objects.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from mezzo._compat import patching, table
from mezzo._config.policy import Policy
from mezzo._masters.weights import is_sharded, weights_of
from mezzo._modules.state import follow_copy
from mezzo._optim.state import inner_optimizer
from mezzo._parallel.fsdp import is_sharded_model
from mezzo._train.arguments import listed
from mezzo._train.loop import master_params, stats
from mezzo._trainers import (
    clipping,
    companions,
    hf_checks,
    logits,
    own_precision,
    pretrained,
    sharding,
)
from mezzo._trainers.recipe import Recipe, has_fp16_weights, refuse, scaled_for, step_metrics

__all__ = ["enable"]

_Target = TypeVar("_Target")
_ATTRIBUTE = "_mezzo"
_FOLLOW = Policy(rules=[{"class": "follow"}])


def enable(trainer_or_accelerator: _Target, **options: Any) -> _Target:
    """Makes a `transformers.Trainer` or an `accelerate.Accelerator` train with mezzo.

    A trainer's other models, such as a reference model or a teacher, then compute as its own does.

    Args:
        trainer_or_accelerator: If its own mixed precision is on, mezzo takes its place.
        options: Those of `mezzo.initialize`. `dtype` defaults to the trainer's own 16-bit type.

    Returns:
        Its first argument.

    Raises:
        ValueError: mezzo cannot serve this set-up. Nothing has changed then.

    Example:
        mezzo.hf.enable(trainer, dtype="bf16").train()
    """
    target: Any = trainer_or_accelerator
    is_trainer = _is_a(target, "transformers.trainer", "Trainer")
    if not is_trainer and not _is_a(target, "accelerate.accelerator", "Accelerator"):
        raise TypeError(
            f"enable takes a transformers.Trainer or an accelerate.Accelerator, but got "
            f"{type(target).__name__}; for Lightning there is mezzo.lightning.Precision, and for "
            f"a loop of your own mezzo.initialize"
        )
    accelerator = target.accelerator if is_trainer else target
    recipe = Recipe(own_precision.completed(options, accelerator))
    if is_trainer:
        hf_checks.check_trainer(target, recipe)
    hf_checks.check_accelerator(accelerator, recipe)
    if (earlier := vars(accelerator).get(_ATTRIBUTE)) and earlier.settings != recipe.settings:
        raise ValueError("mezzo is already enabled here with other options; pass the same again")
    if is_trainer:
        companions.prepare(recipe, target.model, [*vars(target).values(), accelerator._models])
    for model in [target.model] if is_trainer else accelerator._models:
        if not (is_trainer and _awaits_sharding(accelerator, model)):
            recipe.prepare_model(model)
    if _ATTRIBUTE not in vars(accelerator):
        own_precision.turn_off(accelerator)
        _take_over(table.ACCELERATE, accelerator, _ACCELERATOR_METHODS, recipe)
        _prepare_optimizers(accelerator)
    if is_trainer and _ATTRIBUTE not in vars(target):
        _take_over(table.TRAINER, target, _TRAINER_METHODS, recipe)
    return trainer_or_accelerator


def _is_a(value: object, module: str, name: str) -> bool:
    """Without an import: whoever has an instance has imported its class."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _awaits_sharding(accelerator: Any, model: nn.Module) -> bool:
    return bool(accelerator.is_fsdp2) and not is_sharded_model(model)


def _take_over(
    feature: table.Feature, target: Any, wrappers: dict[str, Callable[..., Any]], recipe: Recipe
) -> None:
    """Each wrapper gets the object and the method that it replaces, and then the arguments.

    A pickled trainer names the wrappers, so they keep their names and stay in this module.
    """
    methods = {n: functools.partial(wrappers[n], target, getattr(target, n)) for n in wrappers}
    patching.patch_object(feature, target, methods)
    setattr(target, _ATTRIBUTE, recipe)


def _recipe_of(target: Any) -> Recipe:
    recipe: Recipe = getattr(target, _ATTRIBUTE)
    return recipe


def _optimizers(accelerator: Any) -> list[Optimizer]:
    return [inner_optimizer(wrapper) for wrapper in accelerator._optimizers]


def _prepare_optimizers(accelerator: Any) -> None:
    _recipe_of(accelerator).prepare_optimizers(_optimizers(accelerator), accelerator._models)
    for wrapper in accelerator._optimizers:
        if not vars(wrapper).get("_hears_of_skips"):
            wrapper._hears_of_skips = True
            tell = functools.partial(_tell_of_skip, weakref.ref(wrapper))
            inner_optimizer(wrapper).register_step_post_hook(tell)


def _tell_of_skip(reference: Callable[[], Any], optimizer: Optimizer, *_: object) -> None:
    """Behind `optimizer_step_was_skipped`, which also holds the schedulers."""
    if (wrapper := reference()) is not None:
        wrapper._is_overflow = stats(optimizer).skipped


def _prepare(accelerator: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    optimizers = [inner_optimizer(each) for each in args if isinstance(each, Optimizer)]
    recipe = _recipe_of(accelerator)
    recipe.check_optimizers(optimizers)  # Before any model is changed.
    place = next((i for i, each in enumerate(args) if isinstance(each, nn.Module)), None)
    if place is None or not accelerator.is_fsdp2:
        return own(*args, **kwargs)
    # Under FSDP2 there is one model, and it does not pass through `prepare_model`.
    sharding.hold_shards(optimizers, args[place])
    sharding.make_ready(recipe, args[place])
    prepared = own(*args, **kwargs)
    recipe.prepare_model(prepared[place] if isinstance(prepared, list | tuple) else prepared)
    _prepare_optimizers(accelerator)
    return prepared


def _prepare_model(accelerator: Any, own: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    _recipe_of(accelerator).prepare_model(model)
    prepared = own(model, *args, **kwargs)
    for module in prepared.modules():  # Regional compilation makes shallow copies.
        follow_copy(module)
    _prepare_optimizers(accelerator)
    return prepared


def _prepare_optimizer(
    accelerator: Any, own: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
) -> Any:
    if accelerator.is_fsdp2 and not any(map(is_sharded, weights_of(optimizer))):
        return own(optimizer, *args, **kwargs)  # `_prepare` is about to shard its weights.
    # First, because the wrapper reloads the state, which a plain optimizer would round.
    _recipe_of(accelerator).prepare_optimizers([inner_optimizer(optimizer)], [])
    wrapper = own(optimizer, *args, **kwargs)
    _prepare_optimizers(accelerator)
    return wrapper


def _backward(accelerator: Any, own: Any, loss: torch.Tensor, **kwargs: Any) -> None:
    optimizers, models = _optimizers(accelerator), accelerator._models
    with scaled_for(loss, optimizers, models, "accelerator.prepare") as scaled:
        own(scaled, **kwargs)


def _clip_grad_norm(
    accelerator: Any, own: Any, parameters: Any, max_norm: float, norm_type: float = 2
) -> torch.Tensor:
    return clipping.clip_norm(_optimizers(accelerator), parameters, max_norm, norm_type)


def _clip_grad_value(accelerator: Any, own: Any, parameters: Any, clip_value: float) -> None:
    clipping.clip_value(_optimizers(accelerator), parameters, clip_value)


def _unscale_gradients(accelerator: Any, own: Any, optimizer: Any = None) -> None:
    given = accelerator._optimizers if optimizer is None else optimizer
    optimizers = listed(given, Optimizer, "optimizer")
    if any(map(has_fp16_weights, optimizers)):
        refuse(
            "unscale_gradients on fp16 weights",
            "their .grad cannot hold a true gradient; use accelerator.clip_grad_norm_ or "
            "mezzo.master_params(optimizer)",
        )
    for each in optimizers:
        master_params(each)


def _autocast(accelerator: Any, own: Any, autocast_handler: Any = None) -> Any:
    handler = autocast_handler or accelerator.autocast_handler
    if handler is not None and not handler.enabled:
        return torch.autocast(accelerator.device.type, enabled=False)
    return _recipe_of(accelerator).region()


def _get_state_dict(accelerator: Any, own: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with pretrained.in_fp32(model):
        return own(model, *args, **kwargs)


def _save_model(trainer: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    with pretrained.in_fp32(trainer.model):
        return own(*args, **kwargs)


def _compute_loss(trainer: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    """A subclass's own method, a label smoother and a function of the user's read the logits."""
    is_stock = getattr(own, "__func__", None) is sys.modules["transformers"].Trainer.compute_loss
    has_reader = trainer.label_smoother or trainer.compute_loss_func or any(args[2:3])
    is_compiled = trainer.accelerator.state.dynamo_plugin.backend.value != "NO"
    if not is_stock or has_reader or is_compiled or kwargs.get("return_outputs"):
        return own(*args, **kwargs)
    return logits.without_logits(trainer.model, functools.partial(own, *args, **kwargs))


@contextlib.contextmanager
def _around_loss(trainer: Any, own: Any) -> Iterator[None]:
    """A `compute_loss` of the user's stays in fp32, but may read the 16-bit weights."""
    with own(), _recipe_of(trainer).region(_FOLLOW):
        yield


def _log(trainer: Any, own: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
    if "grad_norm" in logs:
        logs.update(step_metrics(trainer.optimizer))
    return own(logs, *args, **kwargs)


def _load_scaler(trainer: Any, own: Any, checkpoint: str | None) -> None:
    """A checkpoint of the trainer's own fp16 has the state of a `GradScaler`, which is gone."""


def _has_mixed_mesh_grads(trainer: Any, own: Any, model: nn.Module) -> bool:
    """If only some weights are sharded, the trainer would clip the scaled gradients by itself."""
    return False


_ACCELERATOR_METHODS: dict[str, Callable[..., Any]] = {
    "prepare": _prepare,
    "prepare_model": _prepare_model,
    "prepare_optimizer": _prepare_optimizer,
    "backward": _backward,
    "clip_grad_norm_": _clip_grad_norm,
    "clip_grad_value_": _clip_grad_value,
    "unscale_gradients": _unscale_gradients,
    "autocast": _autocast,
    "get_state_dict": _get_state_dict,
}
_TRAINER_METHODS: dict[str, Callable[..., Any]] = {
    "save_model": _save_model,
    "compute_loss": _compute_loss,
    "compute_loss_context_manager": _around_loss,
    "log": _log,
    "_load_scaler": _load_scaler,
    "_has_mixed_mesh_grads": _has_mixed_mesh_grads,
}
