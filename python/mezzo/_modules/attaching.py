"""Puts a `ModuleState` on a module, and takes it off."""

import functools
from collections.abc import Collection, Mapping

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from mezzo._compat import patching, table
from mezzo._config.settings import MODEL_FIELDS, Settings
from mezzo._extension import NARROW
from mezzo._masters.gradient_hooks import adapt_hooks
from mezzo._masters.weights import own_weights, parameter_of, set_owner
from mezzo._modules.state import (
    ATTRIBUTE,
    ModelState,
    ModuleState,
    before_load,
    follow_hooks,
    follow_moves,
    module_state,
)


def attach_module(module: nn.Module, model: ModelState, path: str) -> None:
    state = module_state(module)
    if state is None:
        state = ModuleState(module, model, path, module.__dict__.get("forward"))
        module.__dict__[ATTRIBUTE] = state
        patching.patch_object(table.MODELS, module, {"forward": state})
        follow_hooks(module, state)
        follow_moves(module, state)
        module.register_load_state_dict_pre_hook(before_load)
    state.model, state.path = model, path
    state.parameters = {
        name: parameter_of(weight, model.settings.exact)
        for name, weight in own_weights(module).items()
    }
    for parameter in state.parameters.values():
        parameter.follow_weight()
        set_owner(parameter, module)
        if parameter.weight.dtype in NARROW:
            adapt_hooks(parameter)


def require_patchable(modules: Collection[nn.Module]) -> None:
    patching.require(table.MODELS)
    tables = (value for each in modules for key, value in vars(each).items() if _is_hooks(key))
    if patching.missing_name(table.MODULE_HOOKS) and any(tables):
        patching.require(table.MODULE_HOOKS)
    if any(isinstance(module, ParametrizationList) for module in modules):
        patching.require(table.PARAMETRIZE)


def require_unshared(modules: Mapping[nn.Module, str], settings: Settings) -> None:
    """A default argument such as `activation=nn.ReLU()` is one module for all models."""
    taken = {module: state for module in modules if (state := module_state(module)) is not None}
    if any(own_weights(module) or not modules[module] for module in taken):
        return  # It is the same model, or has a whole one inside.
    for module, state in taken.items():
        if any(getattr(state.model.settings, f) != getattr(settings, f) for f in MODEL_FIELDS):
            raise ValueError(
                f'the {type(module).__name__} at "{modules[module]}" is also part of a model that '
                f"was initialized with other settings; give each model an instance of its own"
            )


def _is_hooks(attribute: str) -> bool:
    return "forward" in attribute and attribute.endswith("hooks")


def detach_module(module: nn.Module) -> None:
    """Gives the module its own methods back. The caller has to keep its state alive."""
    state = module_state(module)
    if state is None:
        return
    del module.__dict__[ATTRIBUTE]
    module.__dict__.pop("_call_impl", None)
    module.__dict__.pop("_apply", None)
    compiled = module.__dict__.get("_compiled_call_impl")
    if isinstance(compiled, functools.partial) and compiled.func == state.call_compiled:
        module.__dict__["_compiled_call_impl"] = compiled.args[0]
    own_forward = state._forward
    if module.__dict__.get("forward") is state:
        del module.__dict__["forward"]
        if own_forward is not None:
            module.__dict__["forward"] = own_forward
