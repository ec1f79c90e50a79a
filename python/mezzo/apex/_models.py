"""What apex adds to a model whose type it sets. Pickled models name the two hooks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_any_only, tree_map_only

from mezzo._extension import NARROW
from mezzo._masters.weights import parameter_of
from mezzo._modules.state import models_among, module_state
from mezzo._pickles import public_in
from mezzo._trainers import pretrained


def narrow_weights(roots: Sequence[nn.Module]) -> list[nn.Parameter]:
    return [weight for root in roots for weight in root.parameters() if weight.dtype in NARROW]


def adapt(roots: Sequence[nn.Module]) -> None:
    # apex casts what the model returns and nothing else. So in a method other than `forward`, the
    # output of a layer has the type of the weights that it meets. A bare container has no methods.
    with_methods = (root for root in roots if type(root) not in {nn.ModuleList, nn.ModuleDict})
    for model in models_among(with_methods):
        model.casts_parts = False
    for root in roots:
        pretrained.guard_masters(root)
        if accept_inputs not in root._forward_pre_hooks.values():
            root.register_forward_pre_hook(accept_inputs, with_kwargs=True)
        for module in root.modules():
            if store_masters not in module._state_dict_hooks.values():
                module.register_state_dict_post_hook(store_masters)


@public_in("mezzo.pickling")
def accept_inputs(model: nn.Module, args: Any, kwargs: Any) -> Any:
    """Makes fp32 of the inputs that no op would cast: float64, and at O0 those of 16 bits."""
    state = module_state(model)
    is_plain = state is None or state.model.settings.opt_level == "O0"
    foreign = (torch.float64, *NARROW) if is_plain else (torch.float64,)
    inputs = (args, kwargs)
    if not tree_any_only(torch.Tensor, lambda tensor: tensor.dtype in foreign, inputs):
        return None
    if any(weight.dtype == torch.float64 for weight in model.parameters()):
        return None
    return tree_map_only(torch.Tensor, lambda t: t.float() if t.dtype in foreign else t, inputs)


@public_in("mezzo.pickling")
def store_masters(module: nn.Module, stored: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Puts the masters in place of 16-bit weights, ties kept, except under `keep_vars`."""
    masters: dict[torch.Tensor, torch.Tensor] = {}
    for name, weight in module.named_parameters(remove_duplicate=False):
        entry = stored.get(prefix + name)
        if weight.dtype not in NARROW or entry is None or entry is weight:
            continue
        if entry.dtype in NARROW:  # Otherwise a submodule has been here.
            entry = parameter_of(weight, exact=False).value()
        stored[prefix + name] = masters.setdefault(weight, entry)
