"""Loads the extension module that is built against torch."""

from mezzo import _build

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "training with mezzo needs PyTorch: pip install torch", name=error.name
    ) from error

_build.require_torch(torch.__version__)

from mezzo import _core  # noqa: E402
from mezzo import _torch as native  # noqa: E402

__all__ = ["NARROW", "TORCH_DTYPES", "native"]

NARROW = (torch.float16, torch.bfloat16)

TORCH_DTYPES = {
    _core.Dtype.fp32: torch.float32,
    _core.Dtype.fp16: torch.float16,
    _core.Dtype.bf16: torch.bfloat16,
}
