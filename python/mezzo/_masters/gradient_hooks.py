"""A user's hooks on a weight's gradient, which were written for a true gradient in fp32."""

import weakref
from collections.abc import Callable

import torch

from mezzo._extension import native
from mezzo._masters.weights import widen


class _Adapter:
    """Hands the hook the gradient without the loss scale, and takes back any floating type."""

    def __init__(self, hook: Callable[..., torch.Tensor | None], owner: native.Parameter) -> None:
        self.hook = hook
        self.owner = weakref.ref(owner)
        if hasattr(hook, "__torch_unserializable__"):  # Without it, saving the weight warns.
            self.__torch_unserializable__ = True

    def __call__(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        owner = self.owner()
        if owner is None or gradient is None:
            return self.hook(gradient)
        scale = owner.scale_of_pass
        true = gradient if scale == 1 else widen(gradient) / scale
        result = self.hook(true)
        if scale != 1:
            return native.scaled_again(true if result is None else result, gradient, scale)
        return result.to(gradient.dtype) if isinstance(result, torch.Tensor) else result


def adapt_hooks(parameter: native.Parameter) -> None:
    hooks = parameter.weight._backward_hooks or {}
    for key, hook in hooks.items():
        if not isinstance(hook, _Adapter):
            hooks[key] = _Adapter(hook, parameter)
        elif hook.owner() is not parameter:
            hook.owner = weakref.ref(parameter)


def give_hooks_back(weight: torch.Tensor) -> None:
    hooks = weight._backward_hooks or {}
    hooks.update({key: hook.hook for key, hook in hooks.items() if isinstance(hook, _Adapter)})
