"""`model_init`: modules that are born in 16 bits."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules import module as hooks

from mezzo import _core
from mezzo._casting.scopes import join_path, module_paths
from mezzo._config.dtypes import DtypeLike, parse_16_bit_dtype
from mezzo._config.policy import Policy, PolicyLike, as_policy
from mezzo._extension import TORCH_DTYPES
from mezzo._masters.weights import own_weights
from mezzo._pickles import public_in
from mezzo._regions import ReentrantContext
from mezzo._train.fp32_draws import Fp32Draws


@public_in("mezzo")
class model_init(ReentrantContext):  # noqa: N801
    """A block in which modules are created directly in 16 bits, so that no fp32 model has to fit.

    Parameters that the policy keeps in fp32 are created in fp32, and buffers keep their type.

    Args:
        dtype: "bf16" or "fp16", or the `torch.dtype`.
        policy: The `Policy`, or the path of the policy file, that the model will be trained with.

    Example:
        with mezzo.model_init("bf16"):
            model = Transformer()
    """

    def __init__(self, dtype: DtypeLike, policy: PolicyLike = None) -> None:
        super().__init__()
        self._dtype = parse_16_bit_dtype(dtype)
        self._policy = as_policy(policy)

    def _enter(self, exits: contextlib.ExitStack) -> None:
        exits.enter_context(_InitHooks(self._dtype, self._policy).active())


class _InitHooks:
    """Gives each parameter its type when it is registered, which is before it is initialized.

    A module learns its path only as its ancestors take it in. So a weight that a scope rule keeps
    in fp32 is drawn again as soon as the part of its path that is known matches, and all types
    are settled at the end, when the paths are whole.
    """

    _threads = threading.local()

    def __init__(self, dtype: _core.Dtype, policy: Policy) -> None:
        self._dtype = dtype
        self._policy = policy._native
        self._draws = Fp32Draws(keep_histories=self._policy.has_scopes)
        self._born: weakref.WeakValueDictionary[int, nn.Parameter] = weakref.WeakValueDictionary()
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer = getattr(self._threads, "hooks", None)
        self._threads.hooks = self
        try:
            with (
                hooks.register_module_parameter_registration_hook(self._on_parameter),
                hooks.register_module_module_registration_hook(self._on_child),
                self._draws,
            ):
                yield
        finally:
            self._threads.hooks = outer
            self._settle()

    def _is_active(self) -> bool:
        return getattr(self._threads, "hooks", None) is self

    def _type_of(self, module: nn.Module, path: str, weight: torch.Tensor) -> torch.dtype:
        classes = [cls.__name__ for cls in type(module).__mro__]
        is_frozen_fp32 = not weight.requires_grad and weight.dtype == torch.float32
        if is_frozen_fp32 and _core.is_constant(classes, path, weight.shape):
            return torch.float32
        return TORCH_DTYPES[self._policy.weight_type(self._dtype, classes, path, weight.dim())]

    def _on_parameter(self, module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        if not self._is_active() or weight is None or type(weight) is not nn.Parameter:
            return
        # A weight that is tied to an earlier one, or that is in training already, keeps its type.
        if weight.dtype != torch.float32 or id(weight) in self._born or weight.grad is not None:
            return
        self._born[id(weight)] = weight
        self._modules.add(module)
        weight.data = weight.data.to(self._type_of(module, name, weight))

    def _on_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if not self._is_active() or child is None:
            return
        self._modules.add(parent)
        if self._policy.has_scopes:
            for weight, dtype in self._types_in(child, name).items():
                if dtype == torch.float32:
                    weight.data = self._draws.cast(weight.data, dtype)

    def _types_in(self, root: nn.Module, prefix: str) -> dict[nn.Parameter, torch.dtype]:
        types: dict[nn.Parameter, torch.dtype] = {}
        for path, module in module_paths(root):
            for name, weight in own_weights(module).items():
                if id(weight) in self._born and types.get(weight) != torch.float32:
                    whole = join_path(prefix, join_path(path, name))
                    types[weight] = self._type_of(module, whole, weight)
        return types

    def _settle(self) -> None:
        children = {child for module in self._modules for child in module.children()}
        for root in [module for module in self._modules if module not in children]:
            for weight, dtype in self._types_in(root, "").items():
                weight.data = self._draws.cast(weight.data, dtype)
