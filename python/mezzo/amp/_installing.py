"""Puts the parts of the drop-in into torch."""

import sys
from pathlib import Path

import torch

from mezzo import _core
from mezzo._casting.ambient import ambient
from mezzo._config.policy import Policy
from mezzo._regions import prepare_for
from mezzo.amp import _autocast, _backward, _models, _scaler, _steps
from mezzo.amp._diagnosis import witness
from mezzo.amp._options import Options
from mezzo.amp._summary import tally


def apply(options: Options) -> None:
    policy = _autocast.as_in_torch(Policy._wrapping(_core.Policy(options.policy)))
    prepare_for(policy)
    _autocast.install()
    _models.install()
    _scaler.install()
    _steps.install()
    if options.dtype == "fp16" or options.report:
        _backward.install(scales=options.dtype == "fp16")
    tally.has_policy = bool(options.policy)
    if ambient.policy is None and "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # Earlier graphs have torch's own casts, and may lack mezzo's guard.
    ambient.policy = policy
    ambient.dtype = None if options.dtype is None else getattr(_core.Dtype, options.dtype)
    witness.report = None if options.report is None else Path(options.report)
