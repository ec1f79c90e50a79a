"""A user's hooks on gradients, which were written for true gradients in fp32."""

import functools
import re
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mezzo._compat import marks, patching, table
from mezzo._extension import NARROW, native
from mezzo._masters.weights import widen

_SCALED = "_mezzo_scaled"
_looked_at: weakref.WeakSet[type] = weakref.WeakSet()  # Reading a value waits for a GPU.


def differentiate_scaled(
    differentiate: Callable[..., Any],
    scale: float,
    control: native.StepControl | None,
    outputs: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs a backward pass from `outputs` times `scale`, and unscales what that returns.

    Without a control, it has that of the pass around it.
    """

    def scaled(output: torch.Tensor) -> torch.Tensor:
        root = widen(output) * scale
        native.mark_scaled(root, scale, control)
        vars(root)[_SCALED] = True
        return root

    with torch.enable_grad():
        roots = tree_map_only(torch.Tensor, scaled, outputs)
    return _unscaled(differentiate(roots, *args, **kwargs), scale)


def is_scaled_root(root: object) -> bool:
    return hasattr(root, _SCALED)


def _unscaled(gradients: Any, scale: float) -> Any:
    return tree_map_only(torch.Tensor, lambda gradient: widen(gradient) / scale, gradients)


class _ScaledPasses(TorchFunctionMode):
    """A hook may start passes of its own, as implicit layers do. They need the scale again."""

    def __init__(self, scale: float) -> None:
        self.scale = scale

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            return differentiate_scaled(func, self.scale, None, *args, **kwargs or {})
        return func(*args, **kwargs or {})


class _Adapter:
    """Hands a tensor's hook the true gradient, and takes back any floating type for 16 bits."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook
        if hasattr(hook, "__torch_unserializable__"):  # Without it, saving the tensor warns.
            self.__torch_unserializable__ = True

    @marks.passes_through
    def __call__(self, gradient: torch.Tensor | None) -> Any:
        scale = _scale_of_pass()
        if scale == 1 or gradient is None:
            result = self.hook(gradient)
        else:
            true = _unscaled(gradient, scale)
            with _ScaledPasses(scale):
                result = self.hook(true)
            result = _scaled_again(true if result is None else result, gradient, scale)
        if isinstance(result, torch.Tensor) and gradient is not None and gradient.dtype in NARROW:
            return result.to(gradient.dtype)
        return result


def _scale_of_pass() -> float:
    return 1 if torch.compiler.is_compiling() else native.scale_of_running_pass()


def _scaled_again(edited: Any, gradient: Any, scale: float) -> Any:
    are_tensors = isinstance(edited, torch.Tensor) and isinstance(gradient, torch.Tensor)
    return native.scaled_again(edited, gradient, scale) if are_tensors else edited


@marks.passes_through
def _run_module_hook(hook: Callable[..., Any], owner: Any, /, *groups: Any, **kwargs: Any) -> Any:
    if _scale_of_pass() == 1:
        return hook(owner, *groups, **kwargs)
    return _run_node_hook(functools.partial(hook, owner, **kwargs), *groups)


@marks.passes_through
def _run_node_hook(hook: Callable[..., Any], /, *groups: Any) -> Any:
    """`groups` are tuples of gradients, of which the hook may replace the first."""
    scale = _scale_of_pass()
    if scale == 1:
        return hook(*groups)
    true = _unscaled(groups, scale)
    with _ScaledPasses(scale):
        result = hook(*true)
    result = true[0] if result is None else result
    if len(result) != len(groups[0]):
        return result  # For torch to report.
    return tuple(_scaled_again(*pair, scale) for pair in zip(result, groups[0], strict=True))


def _register_hook(original: Any, tensor: torch.Tensor, hook: Callable[..., Any]) -> Any:
    """FSDP's hooks only tell the time, and would pay for the arithmetic in each layer."""
    is_timer = str(getattr(hook, "__module__", "")).startswith("torch.distributed")
    return original(tensor, hook if is_timer or isinstance(hook, _Adapter) else _Adapter(hook))


def _register_node_hook(original: Any, hooks: Any, hook: Callable[..., Any]) -> Any:
    """torch's own call the hooks of modules, which are adapted already, or tell the time."""
    return original(hooks, functools.partial(_run_node_hook, hook) if _is_users(hook) else hook)


def _is_users(code: object) -> bool:
    """A wrapper may have taken the `__module__` of what it wraps. `torch.library` calls users'."""
    function = getattr(code, "func", code)
    modules = (str(getattr(each, "__module__", "")) for each in (function, type(function)))
    return not any(re.match(r"mezzo\.|torch\.(?!_library)", each) for each in modules)


@marks.passes_through
def _run_backward(original: Any, node: Any, /, *gradients: Any) -> Any:
    """A function's `backward` counts on the types that it gets, so the scale stays."""
    if _scale_of_pass() == 1 or not _is_users(node._forward_cls.backward):
        return original(node, *gradients)
    results = []

    def run() -> list[torch.Tensor]:
        results.append(original(node, *gradients))
        _look_for_constants(node._forward_cls, _tensors_in(results))
        return _tensors_in(results)

    native.run_users_backward(_tensors_in(gradients), run)
    return results.pop()


def _look_for_constants(function: type, gradients: list[torch.Tensor]) -> None:
    """Some mixtures of experts train an auxiliary loss by returning 1 as its gradient."""
    if function in _looked_at:
        return
    _looked_at.add(function)
    numbers = [each for each in gradients if each.numel() == 1 and native.can_read(each)]
    pairs = zip(numbers, native.scales_in(numbers), strict=True)
    if any(scale == 1 and number.item() == 1 for number, scale in pairs):
        warnings.warn(
            f"{function.__name__}.backward returns a gradient of 1, which lacks the loss scale and "
            f"so is {_scale_of_pass():g} times too small. Add that term to the loss, or use bf16",
            stacklevel=1,
        )


def _tensors_in(values: object) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _retain_grad(original: Any, tensor: torch.Tensor) -> None:
    retained = tensor.retains_grad
    original(tensor)
    if tensor.retains_grad and not retained:
        native.follow_retained_gradient(tensor)


def _take_module_hooks(original: Any, caller: Any, /, *args: Any, **kwargs: Any) -> None:
    original(caller, *args, **kwargs)
    for hooks in (caller.user_hooks, caller.user_pre_hooks):
        hooks[:] = [functools.partial(_run_module_hook, hook) for hook in hooks]


def watch_hooks() -> None:
    """Adapts the hooks that are registered from now on, and all those of modules."""
    wrappers: dict[str, patching.Wrapper] = {
        "register_hook": _register_hook,
        "__init__": _take_module_hooks,
        "__call__": _run_module_hook,
        "_register_hook": _register_node_hook,
        "apply": _run_backward,
        "retain_grad": _retain_grad,
    }
    patching.install(table.GRADIENT_HOOKS, lambda: wrappers, lambda *_: native.current_model())


def adapt_hooks(parameter: native.Parameter) -> None:
    hooks = parameter.weight._backward_hooks or {}
    hooks.update({k: _Adapter(hook) for k, hook in hooks.items() if not isinstance(hook, _Adapter)})


def give_hooks_back(weight: torch.Tensor) -> None:
    hooks = weight._backward_hooks or {}
    hooks.update({key: hook.hook for key, hook in hooks.items() if isinstance(hook, _Adapter)})
