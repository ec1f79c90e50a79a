"""What a way of training on several processes may do to a model, an optimizer and a step."""

import contextlib
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from mezzo._config.settings import Settings
from mezzo._extension import native
from mezzo._parallel.ranks import Ranks


class Member(Protocol):
    """The part of an `OptimizerState` that a strategy sees."""

    control: native.StepControl
    settings: Settings
    ranks: Ranks
    weights: list[torch.Tensor]
    parameters: list[native.Parameter]
    shards: list[tuple[torch.Tensor, native.Parameter]]

    @property
    def optimizer(self) -> Optimizer: ...


class Strategy:
    """Each method is called for every model and optimizer, and passes over those of no concern."""

    def install(self) -> None:
        """Makes the patches by which it hears of wrappers that are made later."""

    def check_model(self, modules: dict[nn.Module, str], settings: Settings) -> None:
        """Refuses a model that it cannot serve. `modules` has the path of each."""

    def prepare_model(self, modules: dict[nn.Module, str], settings: Settings) -> None:
        """Is called once the weights that are not sharded have their types."""

    def check_restoring(self, modules: list[nn.Module]) -> None:
        """Refuses a model whose weights cannot go back to fp32 under it."""

    def check_optimizer(self, optimizer: Optimizer, settings: Settings) -> None:
        """Refuses an optimizer that it cannot serve."""

    def attach_optimizer(self, optimizer: Optimizer) -> None:
        """Is called once, as mezzo takes the optimizer over."""

    def homes_of(self, modules: Iterable[nn.Module]) -> dict[torch.Tensor, tuple[Any, str]]:
        """For each weight that it manages, an attribute that has it or what has replaced it."""
        return {}

    def local_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """The optimizer that has the rule and the state for this process's weights."""
        return optimizer

    def join(self, member: Member) -> None:
        """Is called before each pass and step in a process group. It tells `ranks` whom to meet."""

    def localize_gradients(self, member: Member) -> None:
        """Gives this process's part of each weight its part of the gradient."""

    def around_step(self, member: Member) -> contextlib.AbstractContextManager[None] | None:
        """At most one strategy has something to do around an optimizer's step."""
        return None
