"""`initialize`: checks everything, and only then changes anything."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.optim import Optimizer

from mezzo._casting.scopes import join_path, module_paths
from mezzo._config.dtypes import DtypeLike, parse_16_bit_dtype
from mezzo._config.loss_scale import LossScaleLike
from mezzo._config.policy import PolicyLike
from mezzo._config.settings import MODEL_FIELDS, OPTIMIZER_FIELDS, Settings
from mezzo._extension import native
from mezzo._masters.flat_weights import kept_flat
from mezzo._masters.weights import is_sharded, own_weights, parameter_of, weights_of
from mezzo._modules.attaching import attach_module, require_patchable, require_unshared
from mezzo._modules.state import ModelState, models_among, module_state
from mezzo._optim.state import find_state, state_of
from mezzo._parallel import STRATEGIES
from mezzo._pickles import public_in
from mezzo._train.arguments import listed
from mezzo._train.takeover import attach_optimizers, require_attachable
from mezzo._train.transaction import change_together

Models = TypeVar("Models", bound=nn.Module | Sequence[nn.Module])
Optimizers = TypeVar("Optimizers", bound=Optimizer | Sequence[Optimizer])


@overload
def initialize(models: Models, optimizers: None = None, **settings: Any) -> Models: ...
@overload
def initialize(
    models: Models, optimizers: Optimizers, **settings: Any
) -> tuple[Models, Optimizers]: ...
@public_in("mezzo")  # type: ignore[misc]
def initialize(
    models: Any,
    optimizers: Any = None,
    *,
    opt_level: str = "O2",
    dtype: DtypeLike = "bf16",
    policy: PolicyLike = None,
    loss_scale: LossScaleLike = None,
    max_grad_norm: float | None = None,
    grad_dtype: "DtypeLike | None" = None,
    output_dtype: "DtypeLike | None" = "fp32",
    state_dtype: "DtypeLike | None" = None,
) -> Any:
    """Prepares models and optimizers for mixed precision, in place.

    If it raises an error, it has changed nothing.

    Args:
        models: A `torch.nn.Module`, or a list of them.
        optimizers: An optimizer of their parameters, or a list of them. Optimizers that are passed
            together share one loss scale, one decision to skip and one gradient norm. If there are
            none, a second call with the same settings may bring them later.
        opt_level: "O0" is fp32. "O1" casts ops. "O2" also stores the weights in 16 bits, with
            exact fp32 masters. "O3" has no masters, and rounds weights and moments stochastically.
        dtype: "bf16" or "fp16", or the `torch.dtype`.
        policy: A `Policy`, or the path of a policy file. By default the built-in one.
        loss_scale: A number, "dynamic" or a `LossScale`. By default dynamic for fp16, else none.
        max_grad_norm: Clips the unscaled gradients to this L2 norm in each step.
        grad_dtype: "fp32" gives 16-bit weights fp32 gradients.
        output_dtype: The type of the floating tensors that the outermost call returns. None
            leaves them as they are.
        state_dtype: "fp32", "bf16" or "int8" for the optimizer's moments. By default they are
            fp32, but bf16 for the 16-bit weights of O3.

    Returns:
        `(models, optimizers)` as they were passed, or `models` alone if there are no optimizers.

    Example:
        model, optimizer = mezzo.initialize(model, optimizer, dtype="bf16", max_grad_norm=1.0)
    """
    settings = Settings.parse(
        opt_level=opt_level,
        dtype=dtype,
        policy=policy,
        output_dtype=output_dtype,
        loss_scale=loss_scale,
        max_grad_norm=max_grad_norm,
        grad_dtype=grad_dtype,
        state_dtype=state_dtype,
    )
    roots = list(map(_without_ddp, listed(models, nn.Module, "models")))
    given = [] if optimizers is None else listed(optimizers, Optimizer, "optimizers")
    modules = _modules_of(roots)
    fresh = [optimizer for optimizer in given if find_state(optimizer) is None]
    require_unshared(modules, settings)
    settings = _reconciled(settings, modules, brings_optimizers=bool(given))
    _check_modules(modules)
    for strategy in STRATEGIES:
        strategy.check_model(modules, settings)
    _check_optimizers(given, fresh, modules, settings)
    for optimizer in fresh:
        require_attachable(optimizer, settings)
    _tell_of_widening(modules, settings)  # Warnings may be errors.

    def change(retyping: native.Retyping) -> None:
        _prepare_modules(roots, modules, settings, retyping, for_optimizers=bool(fresh))
        if fresh:
            attach_optimizers(fresh, list(modules), settings)

    change_together(change, modules, fresh)
    return models if optimizers is None else (models, optimizers)


def _modules_of(roots: list[nn.Module]) -> dict[nn.Module, str]:
    paths: dict[nn.Module, str] = {}
    for root in roots:
        for path, module in module_paths(root):
            paths.setdefault(module, path)
    return paths


def _without_ddp(root: nn.Module) -> nn.Module:
    """The wrapper is no part of the model, nor of the paths that scope rules match."""
    return root.module if isinstance(root, nn.parallel.DistributedDataParallel) else root


def _reconciled(
    settings: Settings, modules: dict[nn.Module, str], *, brings_optimizers: bool
) -> Settings:
    """`settings`, and what an earlier call without optimizers asked for on their behalf."""
    for model in models_among(modules):
        earlier = model.settings
        settings.require_same(earlier, MODEL_FIELDS, "the model")
        waiting = {f: getattr(earlier, f) for f in OPTIMIZER_FIELDS if getattr(earlier, f)}
        settings = dataclasses.replace(
            settings, **{f: value for f, value in waiting.items() if getattr(settings, f) is None}
        )
        fields = tuple(waiting) if brings_optimizers else OPTIMIZER_FIELDS
        settings.require_same(earlier, fields, "the model")
    return settings


def _check_modules(modules: dict[nn.Module, str]) -> None:
    require_patchable(modules)
    for module, path in modules.items():
        place = f'the module "{path}"' if path else "the model"
        # On one device or none it only calls its module.
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            raise ValueError(
                f"{place} is a DataParallel on {len(module.device_ids)} devices, whose replicas "
                f"mezzo cannot follow; give it one device in device_ids, or use "
                f"DistributedDataParallel, after initialize"
            )
        if isinstance(module, torch.jit.ScriptModule):
            raise ValueError(f"{place} is TorchScript; initialize the module that it was made from")
        if any(nn.parameter.is_lazy(weight) for weight in own_weights(module).values()):
            raise ValueError(f"{place} is lazy and has no weights yet; run one forward pass first")


def _check_optimizers(
    given: list[Optimizer],
    fresh: list[Optimizer],
    modules: dict[nn.Module, str],
    settings: Settings,
) -> None:
    weights = {id(weight) for module in modules for weight in own_weights(module).values()}
    for optimizer in given:
        name = type(optimizer).__name__
        if not any(id(weight) in weights for weight in weights_of(optimizer)):
            raise ValueError(
                f"the {name} optimizer holds none of the model's parameters, so it belongs to "
                f"another model; make it from model.parameters(), or pass that model too"
            )
        state = find_state(optimizer)
        if state is None:
            continue
        settings.require_same(state.settings, MODEL_FIELDS + OPTIMIZER_FIELDS, "the optimizer")
        if fresh or state.control is not state_of(given[0]).control:
            raise ValueError(
                f"the {name} optimizer was already initialized, apart from the others here; to "
                f"share a loss scale, pass them together in the first call"
            )


def _prepare_modules(
    roots: list[nn.Module],
    modules: dict[nn.Module, str],
    settings: Settings,
    retyping: native.Retyping,
    *,
    for_optimizers: bool,
) -> None:
    # A model that was initialized before keeps its paths, also if only a part of it is passed.
    kept: dict[nn.Module, tuple[ModelState, str]] = {}
    for root in roots:
        if (state := module_state(root)) is not None:
            for path, module in module_paths(root):
                kept[module] = (state.model, join_path(state.path, path).rstrip("."))
    # Optimizers that come later need not be like these.
    remembered = settings
    if for_optimizers:
        forgotten: dict[str, Any] = dict.fromkeys(OPTIMIZER_FIELDS)
        remembered = dataclasses.replace(settings, **forgotten)
    model = ModelState(remembered)
    homes = {module: kept.get(module, (model, path)) for module, path in modules.items()}
    parameters = []  # Their masters must outlive the conversion.
    uses = []
    for module, (_, path) in homes.items():
        classes = [cls.__name__ for cls in type(module).__mro__]
        sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        for name, weight in own_weights(module).items():
            parameters.append(parameter_of(weight, settings.exact))
            if is_sharded(weight):
                parameters[-1].name = parameters[-1].name or join_path(path, name)
            else:
                uses.append(
                    native.ParameterUse(parameters[-1], classes, join_path(path, name), sparse)
                )
    with kept_flat(modules):
        retyping.convert(uses, settings.options())
    for strategy in STRATEGIES:
        strategy.prepare_model({module: path for module, (_, path) in homes.items()}, settings)
    for module, (home, path) in homes.items():
        attach_module(module, home, path)


def _tell_of_widening(modules: dict[nn.Module, str], settings: Settings) -> None:
    weights = (weight for module in modules for weight in own_weights(module).values())
    if settings.opt_level != "O0" and any(weight.is_cpu for weight in weights):
        native.warn_once_of_widening(parse_16_bit_dtype(settings.dtype))
