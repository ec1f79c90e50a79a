"""`apex.normalization`."""

from typing import TYPE_CHECKING, Any

from torch import nn

from mezzo.apex import _missing

__all__ = ["FusedLayerNorm"]


class FusedLayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` with apex's arguments. `memory_efficient` changes no result."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)


if not TYPE_CHECKING:
    __getattr__ = _missing.refuser("apex.normalization")
