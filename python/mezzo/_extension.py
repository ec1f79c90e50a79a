"""Loads the extension module that is built against torch."""

import importlib

_REBUILD = "pip install --force-reinstall --no-deps --no-build-isolation <mezzo's source folder>"

try:
    import torch
except ModuleNotFoundError as error:
    raise ImportError("training with mezzo needs PyTorch: pip install torch") from error

try:
    _BUILT_FOR = importlib.import_module("mezzo._built_for").TORCH
except ModuleNotFoundError as error:
    raise ImportError(f"this mezzo was built without PyTorch; rebuild it: {_REBUILD}") from error

# What mezzo uses of torch is outside its stable ABI.
if torch.__version__.split(".")[:2] != _BUILT_FOR.split("."):
    raise ImportError(
        f"this mezzo was built for torch {_BUILT_FOR}, but torch {torch.__version__} is installed. "
        f"Install torch=={_BUILT_FOR}.*, or rebuild mezzo: {_REBUILD}"
    )

from mezzo import _core  # noqa: E402
from mezzo import _torch as native  # noqa: E402

__all__ = ["NARROW", "TORCH_DTYPES", "native"]

NARROW = (torch.float16, torch.bfloat16)

TORCH_DTYPES = {
    _core.Dtype.fp32: torch.float32,
    _core.Dtype.fp16: torch.float16,
    _core.Dtype.bf16: torch.bfloat16,
}
