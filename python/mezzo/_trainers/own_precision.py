"""Accelerate's own mixed precision: it chooses mezzo's type, and is then turned off.

The accelerator goes on reporting its `mixed_precision`, by which scripts choose the type of their
frozen models. Its autocast and its `GradScaler` must not run on top of mezzo's.
"""

import inspect
from typing import Any

from torch import nn

from mezzo._config.dtypes import parse_16_bit_dtype
from mezzo._config.loss_scale import LossScale, LossScaleLike
from mezzo._extension import TORCH_DTYPES
from mezzo._trainers.recipe import refuse


def completed(options: dict[str, Any], accelerator: Any) -> dict[str, Any]:
    """`options`, and what the accelerator's settings say of those that it leaves out."""
    own = accelerator.mixed_precision
    if own == "no":
        return options
    if own not in {"bf16", "fp16"}:
        refuse(f'mixed_precision="{own}"', 'its types are "bf16" and "fp16"')
    if (asked := parse_16_bit_dtype(options.get("dtype", own)).name) != own:
        refuse(
            f'dtype="{asked}" beside the trainer\'s own {own}',
            f"leave dtype out, or give the trainer {asked}=True and {own}=False, or the "
            f'accelerator mixed_precision="{asked}"',
        )
    has_scaler = own == "fp16" and accelerator.scaler_handler is not None
    scale = {"loss_scale": _loss_scale(accelerator.scaler_handler)} if has_scaler else {}
    return {"dtype": own} | scale | options


def _loss_scale(handler: Any) -> LossScaleLike:
    """From a `GradScalerKwargs`."""
    if not handler.enabled:
        return 1
    return LossScale(
        handler.init_scale,
        growth_factor=handler.growth_factor,
        backoff_factor=handler.backoff_factor,
        growth_interval=handler.growth_interval,
        max_scale=max(LossScale.max_scale, handler.init_scale),
    )


def turn_off(accelerator: Any) -> None:
    """Also in the models and optimizers that it has prepared already."""
    accelerator.native_amp = False
    for holder in (accelerator, *accelerator._optimizers):
        holder.scaler = None
    for module in (module for model in accelerator._models for module in model.modules()):
        _drop_autocast(module)
    if accelerator.is_fsdp2:
        _drop_derived_policy(accelerator.state.fsdp_plugin, accelerator.mixed_precision)


def _drop_derived_policy(plugin: Any, dtype: str) -> None:
    """Accelerate asks FSDP for 16 bits throughout, and mezzo has a type for each weight."""
    policy = plugin.mixed_precision_policy
    if dtype != "no" and policy is not None:
        low = TORCH_DTYPES[parse_16_bit_dtype(dtype)]
        if policy == type(policy)(param_dtype=low, reduce_dtype=low):
            plugin.mixed_precision_policy = None


def _drop_autocast(model: nn.Module) -> None:
    """Others may have wrapped `forward` since, so the autocast is cut out of the chain of calls."""
    # With this attribute, `unwrap_model` would take mezzo's `forward` off too.
    if vars(model).pop("_original_forward", None) is not None:
        caller = inspect.unwrap(model.forward, stop=_calls_autocast)
        if _calls_autocast(caller):
            caller.model_forward = caller.model_forward.__wrapped__


def _calls_autocast(function: object) -> bool:
    return type(function).__name__ == "ConvertOutputsToFp32"
