"""The models that a trainer holds beside the one that it trains, such as a reference model.

A loss such as DPO's is a difference between two models that start out equal. If they did not round
alike, that difference would start as noise.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn

from mezzo._modules.state import module_state
from mezzo._parallel.fsdp import is_sharded_model
from mezzo._trainers import pretrained
from mezzo._trainers.freezing import requiring_grad
from mezzo._trainers.recipe import Recipe


def prepare(recipe: Recipe, model: nn.Module, belongings: Iterable[object]) -> None:
    """Prepares those among a trainer's `belongings` as `model` is about to be."""
    companions = list(dict.fromkeys(_companions(model, _modules_in(belongings))))
    for offloaded in filter(pretrained.is_offloaded, [model, *companions]):
        recipe.prepare_model(offloaded)  # Refuses it, before any other is changed.
    for companion in companions:
        with requiring_grad(_flags_of_twin(companion, model)):
            recipe.prepare_model(companion)


def _modules_in(belongings: Iterable[object]) -> Iterator[nn.Module]:
    for value in belongings:
        held = list(value.values()) if isinstance(value, dict) else value
        items = held if isinstance(held, list | tuple) else [held]
        yield from (item for item in items if isinstance(item, nn.Module))


def _companions(model: nn.Module, candidates: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """A model that is initialized already keeps its settings, and TorchScript cannot be."""
    parts = set(model.modules())
    for module in candidates:
        if module in parts or module_state(module) is not None:
            continue
        inside = list(module.modules())
        if model in inside or isinstance(module, nn.ModuleList | nn.ModuleDict):
            yield from _companions(model, module.children())
        elif list(module.parameters()) and not any(
            isinstance(each, torch.jit.ScriptModule) for each in inside
        ):
            yield module


def _flags_of_twin(companion: nn.Module, model: nn.Module) -> Mapping[nn.Parameter, bool]:
    """A frozen weight would round some values the other way, and at O1 would keep 16 bits."""
    if is_sharded_model(companion) or _layout(companion) != _layout(model):
        return {}
    pairs = zip(companion.parameters(), model.parameters(), strict=True)
    return {weight: twin.requires_grad for weight, twin in pairs}


def _layout(model: nn.Module) -> list[tuple[torch.Size, torch.dtype]]:
    return [(weight.shape, weight.dtype) for weight in model.parameters()]
