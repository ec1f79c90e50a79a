"""Gives one run after another the model with copies of its tensors, and then undoes the run."""

import contextlib
import dataclasses
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from mezzo._casting.roots import inner_module
from mezzo._casting.scopes import module_paths
from mezzo._config.loss_scale import LossScale
from mezzo._config.policy import Policy
from mezzo._config.settings import Settings
from mezzo._diagnose.record import Site
from mezzo._extension import NARROW, native
from mezzo._masters.weights import own_buffers, own_weights, parameter_of
from mezzo._modules.state import ModelState, models_among, module_state
from mezzo._train.initialize import initialize
from mezzo._train.temporary import make_plain, restoring


@dataclasses.dataclass
class Copies:
    model_id: int
    weights: dict[Site, nn.Parameter]  # The copies that the model holds meanwhile.


class Original:
    """A user's model, with what its training is known to be like."""

    def __init__(self, model: nn.Module) -> None:
        self.model = inner_module(model)
        state = module_state(self.model)
        models = [state.model] if state else models_among(self.model.modules())[:1]
        self.settings: Settings | None = models[0].settings if models else None
        self.optimizers = [each for model in models for each in model.optimizers]
        level = self.settings.opt_level if self.settings else "O0"
        self.level = "O2" if level == "O0" else level
        # Rules name the paths from the model that was initialized, of which this may be a part.
        self._prefix = state.path if state else ""
        self.owners = {self.path_of(path): module for path, module in module_paths(self.model)}
        homes = {
            weight: Site(path, name)
            for path, module in reversed(self.owners.items())
            for name, weight in own_weights(module).items()
            if type(weight) is nn.Parameter and weight.is_floating_point()
        }
        self.weights = {homes[w]: w for w in self.model.parameters() if w in homes}
        # Unlike `detach`, `data` shares no version counter with a graph that waits for backward.
        self.masters = {
            site: parameter_of(w, exact=False).value() if w.dtype in NARROW else w.data
            for site, w in self.weights.items()
        }

    def path_of(self, path: str) -> str:
        return ".".join(part for part in (self._prefix, path) if part)

    @property
    def loss_scale(self) -> LossScale | None:
        """The settings that the user gave, if any."""
        given = self.optimizers[0].settings if self.optimizers else self.settings
        return given.loss_scale if given else None

    @contextlib.contextmanager
    def with_copies(self, dtype: str, policy: Policy, *, mixed: bool) -> Iterator[Copies]:
        """Meanwhile the model holds copies of its tensors, and is initialized anew.

        Each run starts from the caller's random state.
        """
        modules = list(self.model.modules())
        states = [(module, state) for module in modules if (state := module_state(module))]
        with contextlib.ExitStack() as undo:
            undo.callback(native.leave_regions().restore)
            undo.enter_context(_keeping_random_state(self.model))
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.enable_grad())
            undo.enter_context(restoring([*modules, *(state for _, state in states)]))
            weights = self._put_in_copies(modules, mixed=mixed)
            model = self._initialize(dtype, policy, mixed=mixed)
            for module, state in states:  # Someone's wrapper of `forward` may still call it.
                state.model, state.path = model, getattr(module_state(module), "path", "")
            self._own_memory(weights)
            yield Copies(model.id, weights)

    def _put_in_copies(self, modules: list[nn.Module], *, mixed: bool) -> dict[Site, nn.Parameter]:
        copies: dict[int, torch.Tensor] = {}
        for module in modules:
            for value in (*own_buffers(module).values(), *vars(module).values()):
                if isinstance(value, torch.Tensor) and id(value) not in copies:
                    copy = value.detach().clone().requires_grad_(value.requires_grad)
                    copies[id(value)] = copy
        copies |= {id(weight): weight for weight in self.model.parameters()}
        weights = {}
        for site, weight in self.weights.items():
            stays = mixed and self.level == "O1" and not weight.requires_grad
            values = weight.data if stays else self.masters[site]
            copies[id(weight)] = weights[site] = nn.Parameter(values.data, weight.requires_grad)
            vars(weights[site]).update(vars(weight))
        for module in modules:
            make_plain(module, copies)
        return weights

    def _initialize(self, dtype: str, policy: Policy, *, mixed: bool) -> ModelState:
        root = self.model
        for name in reversed(self._prefix.split(".")) if self._prefix else ():
            parent = nn.Module()
            parent._modules[name], root = root, parent
        # O3 runs the passes of O2, and needs no masters.
        level = "O3" if mixed and self.level != "O1" else "O1"
        output_dtype: Any = self.settings.output_dtype if self.settings and mixed else "fp32"
        initialize(root, opt_level=level, dtype=dtype, policy=policy, output_dtype=output_dtype)
        return models_among([self.model])[0]

    def _own_memory(self, weights: dict[Site, nn.Parameter]) -> None:
        """Copies the weights that `initialize` has not, since a forward pass may write to one."""
        for site, copy in weights.items():
            original = self.weights[site]
            if copy.data_ptr() in {original.data_ptr(), self.masters[site].data_ptr()}:
                copy.data = copy.data.clone()
            if original.dtype in NARROW and original.grad_dtype == torch.float32:
                copy.grad_dtype = torch.float32


@contextlib.contextmanager
def _keeping_random_state(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(
            torch.random.fork_rng({w.device.index for w in model.parameters() if w.is_cuda})
        )
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        yield
