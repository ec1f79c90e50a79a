"""`apex.fp16_utils`: mixed precision by hand."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mezzo._masters.weights import parameter_of
from mezzo.apex import _missing
from mezzo.apex._fp16_optimizer import FP16_Optimizer

__all__ = [
    "BN_convert_float",
    "FP16_Optimizer",
    "convert_network",
    "master_params_to_model_params",
    "model_grads_to_master_grads",
    "network_to_half",
    "prep_param_lists",
    "to_python_float",
    "tofp16",
]

Module = TypeVar("Module", bound=nn.Module)


class tofp16(nn.Module):  # noqa: N801
    """A layer that casts its input to fp16."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input.half()


def _keeps_fp32(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and module.affine


def BN_convert_float(module: Module) -> Module:  # noqa: N802
    """Makes the batch norms that have weights fp32, in place.

    Args:
        module: The model, which is returned.

    Example:
        model = BN_convert_float(model.half())
    """
    for norm in filter(_keeps_fp32, module.modules()):
        norm.float()
    return module


def convert_network(network: Module, dtype: torch.dtype) -> Module:
    """Casts all weights and buffers in place, but for those of batch norms that have weights.

    Args:
        network: The model, which is returned.
        dtype: The new type.

    Example:
        model = convert_network(model, torch.float16)
    """
    for module in network.modules():
        if not _keeps_fp32(module):
            module._apply(lambda t: t.to(dtype) if t.is_floating_point() else t, recurse=False)
    return network


def network_to_half(network: nn.Module) -> nn.Sequential:
    """Returns `network` in fp16 with fp32 batch norms, behind a layer that casts its input.

    Args:
        network: The model, which is changed in place.

    Example:
        model = network_to_half(model)
    """
    return nn.Sequential(tofp16(), BN_convert_float(convert_network(network, torch.float16)))


def prep_param_lists(
    model: nn.Module, flat_master: bool = False
) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """Returns a list of the model's trained weights, and a list of fp32 copies of them.

    Args:
        model: A model in any floating type.
        flat_master: Joins the copies into one tensor.

    Example:
        model_params, master_params = prep_param_lists(model)
    """
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    values = [parameter_of(w, exact=False).value().to(torch.float32, copy=True) for w in weights]
    if not flat_master:
        return weights, [nn.Parameter(value) for value in values]
    flat = nn.Parameter(torch.cat([value.flatten() for value in values]))
    flat.grad = torch.zeros_like(flat)
    return weights, [flat]


def _parts(flat: torch.Tensor, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = flat.split([weight.numel() for weight in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]


@torch.no_grad()
def model_grads_to_master_grads(
    model_params: Sequence[torch.Tensor],
    master_params: Sequence[torch.Tensor],
    flat_master: bool = False,
) -> None:
    """Copies the model's gradients to the masters as they are, scaled or not.

    Args:
        model_params: The first list from `prep_param_lists`.
        master_params: The second one.
        flat_master: As it was passed there.

    Example:
        model_grads_to_master_grads(model_params, master_params)
    """
    if not flat_master:
        for weight, master in zip(model_params, master_params, strict=True):
            master.grad = None if weight.grad is None else weight.grad.to(master.dtype, copy=True)
        return
    (flat,) = master_params
    flat.grad = torch.zeros_like(flat)
    for weight, part in zip(model_params, _parts(flat.grad, model_params), strict=True):
        if weight.grad is not None:
            part.copy_(weight.grad)


@torch.no_grad()
def master_params_to_model_params(
    model_params: Sequence[torch.Tensor],
    master_params: Sequence[torch.Tensor],
    flat_master: bool = False,
) -> None:
    """Rounds the masters into the model's weights.

    Args:
        model_params: The first list from `prep_param_lists`.
        master_params: The second one.
        flat_master: As it was passed there.

    Example:
        master_params_to_model_params(model_params, master_params)
    """
    masters = _parts(master_params[0], model_params) if flat_master else master_params
    for weight, master in zip(model_params, masters, strict=True):
        weight.data.copy_(master)


def to_python_float(t: Any) -> Any:
    """Returns a plain number.

    Args:
        t: A tensor with one element, or a sequence, of which the first is taken.

    Example:
        total += to_python_float(loss)
    """
    return t.item() if hasattr(t, "item") else t[0]


if not TYPE_CHECKING:
    __getattr__ = _missing.refuser("apex.fp16_utils")
