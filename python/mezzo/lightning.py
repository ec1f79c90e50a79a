"""Mixed precision for Lightning's `Trainer` and for Fabric, as a precision plugin."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mezzo._compat import patching, table
from mezzo._masters.weights import weights_of
from mezzo._modules.state import module_state
from mezzo._optim.state import find_state
from mezzo._parallel.fsdp import is_sharded_model
from mezzo._train.loop import master_params, stats
from mezzo._train.restore import restore
from mezzo._trainers import clipping, pretrained, sharding
from mezzo._trainers.recipe import (
    USE_DATA_PARALLEL,
    Recipe,
    check_device,
    has_fp16_weights,
    is_scaled,
    refuse,
    scaled_for,
    step_metrics,
)

try:
    from lightning import fabric, pytorch
except ModuleNotFoundError as error:
    raise ImportError("mezzo.lightning needs Lightning: pip install lightning") from error

__all__ = ["Precision"]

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
    """The precision plugin for Lightning's `Trainer` and for Fabric.

    Args:
        options: Those of `mezzo.initialize`.

    Example:
        trainer = lightning.Trainer(plugins=mezzo.lightning.Precision(dtype="bf16"))
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(Recipe(options))
        self._norm_before_clipping: float | None = None
        _install_patches()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        _install_patches()

    def convert_module(self, module: Any) -> Any:
        """DistributedDataParallel wraps the model before `connect`, and after this."""
        strategy = module.trainer.strategy
        if isinstance(strategy, pytorch.strategies.DDPStrategy):
            self._prepare(module, [])
            launcher = strategy.launcher
            if hasattr(launcher, "_collect_rank_zero_results"):
                _patch(
                    launcher,
                    _collect_rank_zero_results=functools.partial(_collect_results, launcher),
                )
        return module

    def connect(self, model: Any, optimizers: list[Optimizer], lr_schedulers: Any) -> Any:
        module = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        self._prepare(module, optimizers)
        loop = module.trainer.fit_loop.epoch_loop
        _patch(loop, update_lr_schedulers=functools.partial(_update_schedulers, loop))
        return model, optimizers, lr_schedulers

    def _prepare(self, model: Any, optimizers: list[Optimizer]) -> None:
        trainer, recipe = model.trainer, self._recipe
        check_device(trainer.strategy.root_device)
        recipe.check_clipping("gradient_clip_val", trainer.gradient_clip_val)
        recipe.check_optimizers(optimizers)
        recipe.prepare_model(model)
        recipe.prepare_optimizers(optimizers, [model])
        # The callbacks that average weights save their copy as it is, so it must have fp32.
        for callback in trainer.callbacks:
            average = vars(callback).get("_average_model")
            if isinstance(average, nn.Module) and any(map(module_state, average.modules())):
                restore(average)

    def backward(
        self, tensor: torch.Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        optimizers = model.trainer.optimizers
        if not all(map(find_state, optimizers)):  # Replaced in the middle of a run.
            self._recipe.prepare_optimizers(optimizers, [model])
        with scaled_for(tensor, optimizers, [model], _CONFIGURE) as scaled:
            super().backward(scaled, model, optimizer, *args, **kwargs)

    def _after_closure(self, model: Any, optimizer: Optimizer) -> None:
        # As with Lightning's own scaler, `on_before_optimizer_step` sees true gradients.
        if is_scaled(optimizer) and not has_fp16_weights(optimizer):
            master_params(optimizer)
        super()._after_closure(model, optimizer)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        norm = clipping.clip_norm([optimizer], weights_of(optimizer), clip_val)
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
            for name, value in (metrics | step_metrics(optimizer)).items():
                model.log(f"mezzo/{name}{suffix}", float(value), on_step=True, on_epoch=False)
        return result


def _collect_results(launcher: Any, trainer: Any, results: Any) -> Any:
    """The process that has spawned the ranks gets the masters back, not the 16-bit weights."""
    with pretrained.in_fp32(trainer.lightning_module):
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
        _patch(
            strategy,
            setup_optimizer=self._setup_optimizer,
            clip_gradients_norm=self._clip_gradients_norm,
            get_module_state_dict=functools.partial(_fabric_state_dict, strategy),
        )
        if self._shards():
            strategy._parallelize_fn = functools.partial(self._shard, strategy._parallelize_fn)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a Fabric module, as for an average, takes its strategy along."""
        return {key: vars(self)[key] for key in vars(self).keys() - {"_models", "_optimizers"}}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes, _models=weakref.WeakSet(), _optimizers=weakref.WeakSet())

    def convert_module(self, module: nn.Module) -> nn.Module:
        check_device(self._strategy.root_device)
        if self._shards():
            sharding.make_ready(self._recipe, module)
        else:
            self._prepare(module)
        return module

    def _shards(self) -> bool:
        return isinstance(self._strategy, fabric.strategies.ModelParallelStrategy)

    def _prepare(self, module: nn.Module) -> None:
        self._recipe.prepare_model(module)
        self._models.add(module)
        self._recipe.prepare_optimizers(list(self._optimizers), [module])

    def _shard(self, parallelize: Callable[..., nn.Module], *args: Any) -> nn.Module:
        """See Note [Models without memory]."""
        self._prepare(sharded := parallelize(*args))
        return sharded

    def _setup_optimizer(self, optimizer: Optimizer) -> Any:
        for model in self._models:
            sharding.hold_shards([optimizer], model)
        self._recipe.prepare_optimizers([optimizer], self._models)
        self._optimizers.add(optimizer)
        return type(self._strategy).setup_optimizer(self._strategy, optimizer)

    def backward(self, tensor: torch.Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        optimizers = list(self._optimizers)
        with scaled_for(tensor, optimizers, self._models, "fabric.setup") as scaled:
            super().backward(scaled, model, *args, **kwargs)

    def _clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2,
        error_if_nonfinite: bool = True,
    ) -> torch.Tensor:
        weights = weights_of(optimizer)
        norm = clipping.clip_norm([optimizer], weights, max_norm, norm_type)
        # Under a loss scale, an overflow is how the scale is found.
        if error_if_nonfinite and not norm.isfinite() and not is_scaled(optimizer):
            raise RuntimeError(
                "the norm of the gradients is not finite; to skip such steps, pass "
                "error_if_nonfinite=False to clip_gradients"
            )
        return norm


def _fabric_state_dict(strategy: Any, module: nn.Module) -> Any:
    with pretrained.in_fp32(module):
        return type(strategy).get_module_state_dict(strategy, module)


def _trainer_state_dict(strategy: Any) -> Any:
    with pretrained.in_fp32(strategy.lightning_module):
        return type(strategy).lightning_module_state_dict(strategy)


def _set_up_sharded(strategy: Any, trainer: Any) -> None:
    """Note [Models without memory]
    A model on the meta device is prepared as soon as it is sharded. Lightning then gives it memory,
    whose values mean nothing until a checkpoint is loaded, and might be refused as past fp16.
    """
    if is_sharded_model(strategy.lightning_module):
        strategy.precision_plugin._prepare(strategy.lightning_module, [])
    type(strategy).setup(strategy, trainer)


def _patch(target: object, **methods: object) -> None:
    patching.patch_object(table.LIGHTNING, target, methods)


def _require_supported(strategy: Any, strategies: Any) -> None:
    kinds = (
        strategies.SingleDeviceStrategy | strategies.DDPStrategy | strategies.ModelParallelStrategy
    )
    if not isinstance(strategy, kinds) or isinstance(strategy, strategies.DeepSpeedStrategy):
        refuse(
            type(strategy).__name__,
            f'{USE_DATA_PARALLEL}, so pass strategy="ddp" or a ModelParallelStrategy',
        )


def _set_for_trainer(original: Any, strategy: Any, plugin: Any) -> None:
    if isinstance(plugin, Precision):
        _require_supported(strategy, pytorch.strategies)
        _patch(
            strategy, lightning_module_state_dict=functools.partial(_trainer_state_dict, strategy)
        )
        if isinstance(strategy, pytorch.strategies.ModelParallelStrategy):
            _patch(strategy, setup=functools.partial(_set_up_sharded, strategy))
    original(strategy, plugin)


def _set_for_fabric(original: Any, strategy: Any, plugin: Any) -> None:
    if isinstance(plugin, Precision):
        _require_supported(strategy, fabric.strategies)
        plugin = _FabricPlugin(plugin._recipe, strategy)
    original(strategy, plugin)


def _install_patches() -> None:
    """No hook tells a plugin of its strategy. Other plugins pass untouched.

    The strategy launches the processes and makes the state dicts, and in Fabric nothing else sees
    an optimizer before its first step.
    """
    patching.require(table.LIGHTNING)
    setters = {"precision_plugin": _set_for_trainer, "precision": _set_for_fabric}
    patching.install(table.LIGHTNING, lambda: setters, lambda *_: False)
