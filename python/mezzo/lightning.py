"""Mixed precision for Lightning's `Trainer` and for Fabric, as a precision plugin."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mezzo._optim import state as _optimizer
from mezzo._train.loop import master_params, stats
from mezzo._trainers import clipping as _clipping
from mezzo._trainers import pretrained as _pretrained
from mezzo._trainers import recipe as _recipe
from mezzo._trainers.recipe import Recipe, refuse

try:
    from lightning import fabric, pytorch
except ModuleNotFoundError as error:
    raise ImportError("mezzo.lightning needs Lightning: pip install lightning") from error

__all__ = ["Precision"]

# These keep or swap copies of the visible weights, and would drop the masters.
_AVERAGERS = frozenset({"StochasticWeightAveraging", "WeightAveraging"})
_CONFIGURE = "Lightning through configure_optimizers"


class _Plugin(fabric.plugins.Precision):
    """What the plugins for the `Trainer` and for Fabric have in common."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        bits = "16" if recipe.settings.dtype == "fp16" else "bf16"
        names = {"O0": "32-true", "O1": f"{bits}-mixed"}
        self.precision = names.get(recipe.settings.opt_level, f"{bits}-true")

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        return self._recipe.region()

    def main_params(self, optimizer: Optimizer) -> list[torch.Tensor]:
        return master_params(optimizer)


class Precision(_Plugin, pytorch.plugins.Precision):
    """For `Trainer(plugins=...)` and `Fabric(plugins=...)`, with `mezzo.initialize`'s options."""

    def __init__(self, **options: Any) -> None:
        super().__init__(Recipe(options))
        self._norm_before_clipping: float | None = None

    def convert_module(self, module: Any) -> Any:
        """DistributedDataParallel wraps the model before `connect`, and after this."""
        strategy = module.trainer.strategy
        if isinstance(strategy, pytorch.strategies.DDPStrategy):
            self._prepare(module, [])
            launcher = strategy.launcher
            if hasattr(launcher, "_collect_rank_zero_results"):
                launcher._collect_rank_zero_results = functools.partial(_collect_results, launcher)
        return module

    def connect(self, model: Any, optimizers: list[Optimizer], lr_schedulers: Any) -> Any:
        module = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        self._prepare(module, optimizers)
        loop = module.trainer.fit_loop.epoch_loop
        loop.update_lr_schedulers = functools.partial(_update_schedulers, loop)
        return model, optimizers, lr_schedulers

    def _prepare(self, model: Any, optimizers: list[Optimizer]) -> None:
        trainer, recipe = model.trainer, self._recipe
        _recipe.check_device(trainer.strategy.root_device)
        recipe.check_clipping("gradient_clip_val", trainer.gradient_clip_val)
        recipe.check_optimizers(optimizers)
        for callback in trainer.callbacks if recipe.narrows_weights else ():
            if any(cls.__name__ in _AVERAGERS for cls in type(callback).__mro__):
                refuse(f"{type(callback).__name__} at {recipe.settings.opt_level}", _recipe.USE_O1)
        recipe.prepare_model(model)
        recipe.prepare_optimizers(optimizers, [model])

    def backward(
        self, tensor: torch.Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        optimizers = model.trainer.optimizers
        if not all(map(_optimizer.find_state, optimizers)):  # Replaced in the middle of a run.
            self._recipe.prepare_optimizers(optimizers, [model])
        with _recipe.scaled_for(tensor, optimizers, [model], _CONFIGURE) as scaled:
            super().backward(scaled, model, optimizer, *args, **kwargs)

    def _after_closure(self, model: Any, optimizer: Optimizer) -> None:
        # As with Lightning's own scaler, `on_before_optimizer_step` sees true gradients.
        if _recipe.is_scaled(optimizer) and not _recipe.has_fp16_weights(optimizer):
            master_params(optimizer)
        super()._after_closure(model, optimizer)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        norm = _clipping.clip_norm([optimizer], _optimizer.weights_of(optimizer), clip_val)
        self._norm_before_clipping = norm.item()

    def optimizer_step(
        self, optimizer: Optimizer, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        result = super().optimizer_step(optimizer, model, closure, **kwargs)
        norm, self._norm_before_clipping = self._norm_before_clipping, None
        if model.trainer.loggers:
            optimizers = model.trainer.optimizers
            suffix = f"_{optimizers.index(optimizer)}" if len(optimizers) > 1 else ""
            metrics = {"grad_norm": norm or stats(optimizer).grad_norm}
            for name, value in (metrics | _recipe.step_metrics(optimizer)).items():
                model.log(f"mezzo/{name}{suffix}", float(value), on_step=True, on_epoch=False)
        return result


def _collect_results(launcher: Any, trainer: Any, results: Any) -> Any:
    """The process that has spawned the ranks gets the masters back, not the 16-bit weights."""
    with _pretrained.in_fp32(trainer.lightning_module):
        return type(launcher)._collect_rank_zero_results(launcher, trainer, results)


def _update_schedulers(loop: Any, interval: str, *args: Any, **kwargs: Any) -> None:
    """A schedule that counts steps waits when one is skipped."""
    if interval != "step" or not any(stats(each).skipped for each in loop.trainer.optimizers):
        type(loop).update_lr_schedulers(loop, interval, *args, **kwargs)


class _FabricPlugin(_Plugin):
    """Takes the place of a `Precision` in Fabric, which calls its hooks with other arguments."""

    def __init__(self, recipe: Recipe, strategy: Any) -> None:
        super().__init__(recipe)
        self._strategy = strategy
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        strategy.setup_optimizer = self._setup_optimizer
        strategy.clip_gradients_norm = self._clip_gradients_norm
        strategy.get_module_state_dict = functools.partial(_fabric_state_dict, strategy)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a Fabric module, as for an average, takes its strategy along."""
        return vars(self) | {"_models": weakref.WeakSet(), "_optimizers": weakref.WeakSet()}

    def convert_module(self, module: nn.Module) -> nn.Module:
        _recipe.check_device(self._strategy.root_device)
        self._recipe.prepare_model(module)
        self._models.add(module)
        self._recipe.prepare_optimizers(list(self._optimizers), [module])
        return module

    def _setup_optimizer(self, optimizer: Optimizer) -> Any:
        self._recipe.prepare_optimizers([optimizer], self._models)
        self._optimizers.add(optimizer)
        return type(self._strategy).setup_optimizer(self._strategy, optimizer)

    def backward(self, tensor: torch.Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        optimizers = list(self._optimizers)
        with _recipe.scaled_for(tensor, optimizers, self._models, "fabric.setup") as scaled:
            super().backward(scaled, model, *args, **kwargs)

    def _clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2,
        error_if_nonfinite: bool = True,
    ) -> torch.Tensor:
        weights = _optimizer.weights_of(optimizer)
        norm = _clipping.clip_norm([optimizer], weights, max_norm, norm_type)
        # Under a loss scale, an overflow is how the scale is found.
        if error_if_nonfinite and not norm.isfinite() and not _recipe.is_scaled(optimizer):
            raise RuntimeError(
                "the norm of the gradients is not finite; to skip such steps, pass "
                "error_if_nonfinite=False to clip_gradients"
            )
        return norm


def _fabric_state_dict(strategy: Any, module: nn.Module) -> Any:
    with _pretrained.in_fp32(module):
        return type(strategy).get_module_state_dict(strategy, module)


def _trainer_state_dict(strategy: Any) -> Any:
    with _pretrained.in_fp32(strategy.lightning_module):
        return type(strategy).lightning_module_state_dict(strategy)


def _join_trainer(plugin: Precision, strategy: Any) -> _Plugin:
    strategy.lightning_module_state_dict = functools.partial(_trainer_state_dict, strategy)
    return plugin


def _join_fabric(plugin: Precision, strategy: Any) -> _Plugin:
    return _FabricPlugin(plugin._recipe, strategy)


def _wrap_setter(strategies: Any, name: str, join: Callable[[Precision, Any], _Plugin]) -> None:
    original = getattr(strategies.Strategy, name)

    def set_plugin(strategy: Any, plugin: Any) -> None:
        if isinstance(plugin, Precision):
            kinds = strategies.SingleDeviceStrategy | strategies.DDPStrategy
            if not isinstance(strategy, kinds) or isinstance(
                strategy, strategies.DeepSpeedStrategy
            ):
                refuse(type(strategy).__name__, f'{_recipe.USE_DDP}, so pass strategy="ddp"')
            plugin = join(plugin, strategy)
        original.fset(strategy, plugin)

    setattr(strategies.Strategy, name, original.setter(set_plugin))


# No hook tells a plugin of its strategy, which launches the processes, makes the state dicts, and
# in Fabric is alone in seeing an optimizer before its first step. Other plugins pass untouched.
_wrap_setter(pytorch.strategies, "precision_plugin", _join_trainer)
_wrap_setter(fabric.strategies, "precision", _join_fabric)
