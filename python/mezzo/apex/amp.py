"""`apex.amp`."""

import collections
import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import distributed, nn
from torch.optim import Optimizer

from mezzo._masters.weights import weights_of
from mezzo._optim.state import find_state
from mezzo._train import initialize as _initialize
from mezzo._train.arguments import listed
from mezzo._train.takeover import require_attachable
from mezzo._trainers.freezing import requiring_grad
from mezzo.apex import _backward, _casts, _missing, _models
from mezzo.apex._casts import (
    disable_casts,
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from mezzo.apex._fp16_optimizer import FP16_Optimizer
from mezzo.apex._handle import Handle
from mezzo.apex._levels import Properties, properties_of
from mezzo.apex._scaler import Saved, Scaler, unscaled_settings

__all__ = [
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]


class _State:
    """apex's interface is global: `state_dict` takes no argument. Scripts read its attributes."""

    def __init__(self) -> None:
        self.enabled: bool | None = None  # By the last call of `initialize`.
        self.opt_properties: Properties  # As in apex, absent until then.
        self.loss_scalers: list[Scaler] = []
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.handle = Handle(enabled=False, loss_scale=1)


_amp_state = _State()


def initialize(
    models: nn.Module | Sequence[nn.Module],
    optimizers: Optimizer | Sequence[Optimizer] | None = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | bool | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    """Prepares models and optimizers in place, and returns them as they were passed.

    Each call starts the loss scales afresh, unless it has no optimizers and others are in use.

    The arguments are those of `apex.amp.initialize`. docs/migration.md says where they differ.

    Example:
        model, optimizer = amp.initialize(model, optimizer, opt_level="O2")
    """
    if not enabled:
        _adopt(None, [], has_optimizers=optimizers is not None)
        return models if optimizers is None else (models, optimizers)
    properties = properties_of(
        opt_level,
        cast_model_type=cast_model_type,
        patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
        loss_scale=loss_scale,
    )
    if not isinstance(num_losses, int) or num_losses < 1:
        raise ValueError(f"num_losses must be a whole number from 1 up, but got {num_losses!r}")
    limits: dict[str, Any] = {"min_loss_scale": min_loss_scale, "max_loss_scale": max_loss_scale}
    scalers = [Scaler(properties.loss_scale, **limits) for _ in range(num_losses)]
    given = _bare(optimizers)
    _prepare(listed(models, nn.Module, "models"), given, properties, cast_model_outputs, verbosity)
    _adopt(properties, scalers, has_optimizers=bool(given))
    _amp_state.optimizers.update(given)
    return models if optimizers is None else (models, optimizers)


def _bare(optimizers: Any) -> list[Optimizer]:
    items = optimizers if isinstance(optimizers, list | tuple) else [optimizers]
    if optimizers is None or not items:
        return []
    if any(isinstance(item, FP16_Optimizer) for item in items):
        raise RuntimeError(
            "amp keeps the masters and the loss scale itself, so it takes no FP16_Optimizer; "
            "pass the one inside, which is its `.optimizer`"
        )
    return listed(optimizers, Optimizer, "optimizers")


def _prepare(
    roots: list[nn.Module],
    optimizers: list[Optimizer],
    properties: Properties,
    output_dtype: torch.dtype | None,
    verbosity: int,
) -> None:
    def report(message: str) -> None:
        if verbosity > 0 and not (distributed.is_initialized() and distributed.get_rank() > 0):
            print(message)

    kept = _models.narrow_weights(roots) if properties.cast_model_type is False else []
    arguments = properties.engine_arguments({weight.dtype for weight in kept})
    settings = unscaled_settings("O2" if kept else arguments["opt_level"])
    for optimizer in optimizers:
        _backward.require_preparable(optimizer)
        if find_state(optimizer) is None:
            require_attachable(optimizer, settings)
    with requiring_grad(dict.fromkeys(kept, False)):  # O1 widens only the weights that are trained.
        _initialize.initialize(roots, output_dtype=output_dtype or "fp32", **arguments)
    if not properties.patch_torch_functions:
        _models.adapt(roots)
    modules = [module for root in roots for module in root.modules()]
    for optimizer in optimizers:
        _backward.prepare(optimizer, modules, settings).report = report
    report(f"mezzo.apex: {properties}")


def _adopt(properties: Properties | None, scalers: list[Scaler], *, has_optimizers: bool) -> None:
    patches = properties is not None and properties.patch_torch_functions
    in_charge = has_optimizers or not _amp_state.optimizers
    if patches:
        _casts.patched.set()
    elif in_charge and not _amp_state.handle.is_active():
        _casts.patched.clear()
    if in_charge:
        _amp_state.enabled = properties is not None
        _amp_state.loss_scalers = scalers
        _amp_state.optimizers.clear()
        if properties is not None:
            _amp_state.opt_properties = properties


def scale_loss(
    loss: torch.Tensor,
    optimizers: Optimizer | Sequence[Optimizer],
    loss_id: int = 0,
    model: nn.Module | None = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> contextlib.AbstractContextManager[torch.Tensor]:
    """Yields the loss times its loss scale, to call `backward` on.

    On exit the gradients are unscaled and the scale moves. After an overflow, each of
    `optimizers` skips its next step.

    Args:
        loss: The loss.
        optimizers: Every optimizer whose weights the loss reaches.
        loss_id: Which of the `num_losses` loss scales to use.
        model: Has no effect.
        delay_unscale: Leaves the unscaling and the check for overflow to a later pass.
        delay_overflow_check: Is not supported.

    Example:
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
    """
    if _amp_state.enabled is None:
        raise RuntimeError("call amp.initialize(model, optimizer) before amp.scale_loss")
    if not _amp_state.enabled:
        return contextlib.nullcontext(loss)
    if delay_overflow_check:
        raise NotImplementedError("delay_overflow_check is not supported; use delay_unscale=True")
    scalers = _amp_state.loss_scalers
    if not 0 <= loss_id < len(scalers):
        raise IndexError(
            f"loss_id is {loss_id}, but amp.initialize was given num_losses={len(scalers)}; "
            f"the losses are numbered from 0"
        )
    steppers = [_stepper_of(optimizer) for optimizer in listed(optimizers, Optimizer, "optimizers")]
    return _backward.scaled_pass(loss, steppers, scalers[loss_id], delay=delay_unscale)


def _stepper_of(optimizer: Optimizer) -> _backward.Stepper:
    stepper = _backward.find_stepper(optimizer)
    if stepper is None:
        raise ValueError(
            f"this {type(optimizer).__name__} optimizer is not initialized; "
            f"pass it to amp.initialize with its model first"
        )
    return stepper


def master_params(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """Yields the tensors that the optimizer updates, with true gradients. At O2 they are masters.

    Args:
        optimizer: Any optimizer, or an `FP16_Optimizer`.

    Example:
        torch.nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
    """
    inner = optimizer.optimizer if isinstance(optimizer, FP16_Optimizer) else optimizer
    stepper = _backward.find_stepper(inner)
    yield from weights_of(optimizer) if stepper is None else stepper.master_params()


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """Returns the scale of each loss, and its count of passes without an overflow.

    Args:
        destination: A dict to add the entries to, in place of a new one.

    Example:
        torch.save({"model": model.state_dict(), "amp": amp.state_dict()}, "checkpoint.pt")
    """
    stored = collections.OrderedDict() if destination is None else destination
    for index, scaler in enumerate(_amp_state.loss_scalers):
        stored[f"loss_scaler{index}"] = scaler.save()
    return stored


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restores the loss scales. Call it after `initialize`.

    Args:
        state_dict: What `state_dict` returned, here or under apex.

    Example:
        amp.load_state_dict(checkpoint["amp"])
    """
    if _amp_state.enabled is None:
        raise RuntimeError("call amp.initialize(model, optimizer) before amp.load_state_dict")
    if strangers := [key for key in state_dict if "loss_scaler" not in str(key)]:
        raise RuntimeError(
            f"this is not amp's state dict: it has the keys {strangers[:5]}. Nothing was loaded; "
            f"pass what amp.state_dict() returned"
        )
    saved = [Saved.read(entry, key) for key, entry in state_dict.items()]
    scalers = _amp_state.loss_scalers
    if _amp_state.enabled and len(saved) != len(scalers):
        print(f"mezzo.apex: the checkpoint has {len(saved)} loss scales, for {len(scalers)} losses")
    for scaler, state in zip(scalers, saved, strict=False):
        scaler.restore(state)


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> Handle:
    """Casts all ops on this thread from now on, as at O1. The handle scales the losses.

    Args:
        enabled: False gives a handle that does nothing.
        loss_scale: A number, or "dynamic".
        enable_caching: Has no effect.
        verbose: Has no effect.
        allow_banned: Has no effect.

    Example:
        handle = amp.init()
        with handle.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
    """
    _amp_state.handle._deactivate()
    _amp_state.handle = Handle(enabled=enabled, loss_scale=loss_scale)
    return _amp_state.handle


if not TYPE_CHECKING:
    __getattr__ = _missing.refuser("apex.amp")
