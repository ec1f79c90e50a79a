"""torch.amp's interface, on mezzo's engine. docs/amp.md has the details."""

import importlib
import os
from typing import TYPE_CHECKING

from mezzo._config.dtypes import DtypeLike
from mezzo._config.policy import PolicyLike
from mezzo.amp._options import Options

if TYPE_CHECKING:
    from mezzo.amp._autocast import autocast, custom_bwd, custom_fwd
    from mezzo.amp._scaler import GradScaler

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd", "install"]

# These need torch. A script may set up its environment before it imports that.
_MODULE_OF = {
    "GradScaler": "_scaler",
    "autocast": "_autocast",
    "custom_bwd": "_autocast",
    "custom_fwd": "_autocast",
}


def install(
    policy: PolicyLike = None,
    dtype: "DtypeLike | None" = None,
    diagnose: str | os.PathLike[str] | None = None,
) -> None:
    """Runs torch.amp on mezzo from now on, in this process and in those that it starts.

    An argument that is left out keeps what an earlier call, or `python -m mezzo.amp`, has set.

    Args:
        policy: A `mezzo.Policy`, or the path of a policy file. By default the built-in one.
        dtype: "bf16" or "fp16", in place of the script's own type. It also turns mixed precision
            on for a script that has none.
        diagnose: The path of an HTML report on the first batch that loss scaling cannot cure.

    Example:
        mezzo.amp.install(policy="policy.toml")
        with torch.autocast("cpu"):
            loss = model(batch).square().mean()
    """
    options = Options.inherited().changed(policy, dtype, diagnose)
    importlib.import_module("mezzo._extension")  # Explains a torch that is missing or unfit.
    importlib.import_module("mezzo.amp._installing").apply(options)
    options.hand_down()


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'mezzo.amp' has no attribute {name!r}")
        importlib.import_module("mezzo._extension")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
