"""What mezzo does for any trainer, which hands over models and optimizers one at a time."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from mezzo._compat import patching, table
from mezzo._config.policy import Policy
from mezzo._config.settings import OPTIMIZER_FIELDS, Settings
from mezzo._masters.weights import weights_of
from mezzo._modules.state import models_among
from mezzo._optim.state import find_state, state_of
from mezzo._pickles import public_in
from mezzo._regions import autocast
from mezzo._train.initialize import initialize
from mezzo._train.loop import scale_loss, stats
from mezzo._train.takeover import attach_optimizers, connect_models, require_attachable
from mezzo._trainers import pretrained

USE_DATA_PARALLEL = "several processes need DistributedDataParallel or FSDP2"


def refuse(what: str, reason: str) -> NoReturn:
    raise ValueError(f"mezzo cannot serve {what}: {reason}")


def check_device(device: torch.device) -> None:
    if device.type not in {"cpu", "cuda"}:
        refuse(f'the device "{device.type}"', "it casts ops on the CPU and on CUDA only")


def is_scaled(optimizer: Optimizer) -> bool:
    return state_of(optimizer).control.scales


def step_metrics(optimizer: Optimizer) -> dict[str, float]:
    latest = stats(optimizer)
    scale = {"loss_scale": latest.loss_scale} if is_scaled(optimizer) else {}
    return scale | {"skipped_steps": latest.skipped_steps}


def has_fp16_weights(optimizer: Optimizer) -> bool:
    """Their `.grad` cannot hold a true gradient, so it stays scaled."""
    return any(w.dtype == torch.float16 and w.requires_grad for w in weights_of(optimizer))


@public_in("mezzo.pickling")
class Recipe:
    """The options of `initialize`, checked at once and applied later."""

    def __init__(self, options: dict[str, Any]) -> None:
        defaults = initialize.__kwdefaults__ or {}
        if unknown := sorted(options.keys() - defaults.keys()):
            raise TypeError(f"unknown option {unknown[0]!r}; the options are {', '.join(defaults)}")
        self.settings = Settings.parse(**defaults | options)

    def check_clipping(self, argument: str, limit: float | None) -> None:
        own = self.settings.max_grad_norm
        if own is not None and limit and limit != own:
            refuse(f"max_grad_norm={own} beside {argument}={limit}", "set only one of them")

    def check_sharding(self) -> None:
        """`initialize` would say the same, but only once the model has been sharded."""
        if self.settings.opt_level == "O3":
            refuse("FSDP at O3", 'its shards stay in fp32, so pass opt_level="O2"')

    def check_optimizer_name(self, name: str) -> None:
        """By the name of its class, or the one that transformers gives it."""
        letters = name.lower().replace("_", "")
        if "lomo" in letters or "layerwise" in letters:
            refuse(
                f"the optimizer {name}",
                "it steps during backward, before an overflow is known; choose another",
            )

    def check_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            self.check_optimizer_name(type(optimizer).__name__)
            if (state := find_state(optimizer)) is not None:
                fields = ("opt_level", "dtype", *OPTIMIZER_FIELDS)
                self.settings.require_same(state.settings, fields, "the optimizer")
            else:
                require_attachable(optimizer, self.settings)

    def prepare_model(self, model: nn.Module) -> None:
        """May be called again, as after layers were added."""
        if pretrained.is_offloaded(model):
            refuse("a model that device_map has offloaded", "load all of it onto one device")
        if "peft" in sys.modules and pretrained.has_adapters(model):
            patching.require(table.PEFT)
        settings = self.settings
        initialize(
            model,
            opt_level=settings.opt_level,
            dtype=settings.dtype,
            policy=pretrained.with_fp32_modules(settings.policy, model, settings.dtype),
            output_dtype=settings.output_dtype,
        )
        pretrained.guard_masters(model)

    def prepare_optimizers(
        self, optimizers: Sequence[Optimizer], models: Iterable[nn.Module]
    ) -> None:
        """Each gets a loss scale of its own. May be called again, with more of either."""
        self.check_optimizers(optimizers)
        for optimizer in optimizers:
            if find_state(optimizer) is None:
                attach_optimizers([optimizer], [], self.settings)
        for model in models:
            weights = set(model.parameters())
            for optimizer in optimizers:
                if not weights.isdisjoint(weights_of(optimizer)):
                    connect_models([optimizer], models_among(model.modules()))

    def region(self, policy: Policy | None = None) -> contextlib.AbstractContextManager[Any]:
        """For the user's code around the models."""
        if self.settings.opt_level == "O0":
            return contextlib.nullcontext()
        return autocast(self.settings.dtype, policy or self.settings.policy)


@contextlib.contextmanager
def scaled_for(
    loss: torch.Tensor, optimizers: Sequence[Optimizer], models: Iterable[nn.Module], call: str
) -> Iterator[torch.Tensor]:
    """`scale_loss` for all the optimizers that a loop has handed to `call`."""
    if optimizers:
        with scale_loss(loss, list(optimizers)) as scaled:
            yield scaled
    elif any(weight.requires_grad for model in models for weight in model.parameters()):
        raise RuntimeError(
            f"mezzo has seen no optimizer, so a step would miss the masters and the loss scale; "
            f"pass the optimizer to {call}, or freeze the model with requires_grad_(False)"
        )
    else:
        yield loss
