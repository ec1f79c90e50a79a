"""apex's levels and their overrides, as arguments of `mezzo.initialize`."""

import dataclasses
from collections.abc import Set
from typing import Any

import torch

from mezzo._config.policy import Policy
from mezzo._extension import NARROW

# apex refuses this loss only for 16-bit inputs at O1, so scripts that ran under it do call it.
_FP32 = ["binary_cross_entropy"]
POLICY = Policy(fp32=_FP32)
_AS_GIVEN = Policy(rules=[{"class": "follow"}, {"op": _FP32, "class": "fp32"}])

_NORMS = ["layer_norm", "rms_norm", "group_norm", "instance_norm"]
_WEIGHTS = ["weight", "bias", "*.weight", "*.bias"]


@dataclasses.dataclass(frozen=True)
class Properties:
    opt_level: str
    cast_model_type: torch.dtype | bool | None
    patch_torch_functions: bool
    keep_batchnorm_fp32: bool | None
    master_weights: bool | None
    loss_scale: float | str

    def engine_arguments(self, kept_types: Set[torch.dtype]) -> dict[str, Any]:
        """`kept_types` are those of the 16-bit weights that `cast_model_type=False` leaves."""
        if kept_types and not self.patch_torch_functions:
            dtype = "fp16" if torch.float16 in kept_types else "bf16"
            return {"opt_level": "O1", "dtype": dtype, "policy": _AS_GIVEN}
        if self.cast_model_type not in NARROW:
            level = "O1" if self.patch_torch_functions else "O0"
            return {"opt_level": level, "dtype": "fp16", "policy": POLICY}
        # These scopes match no module, so the norms still compute in fp32.
        norms = _NORMS if self.keep_batchnorm_fp32 else [*_NORMS, "batch_norm"]
        policy = Policy(fp32=_FP32, rules=[{"op": norms, "scope": _WEIGHTS, "class": "follow"}])
        level = "O2" if self.master_weights else "O3"
        return {"opt_level": level, "dtype": self.cast_model_type, "policy": policy}

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self).items())


_LEVELS = {
    "O0": Properties("O0", torch.float32, False, None, False, 1.0),
    "O1": Properties("O1", None, True, None, None, "dynamic"),
    "O2": Properties("O2", torch.float16, False, True, True, "dynamic"),
    "O3": Properties("O3", torch.float16, False, False, False, 1.0),
}


def properties_of(opt_level: str, **overrides: Any) -> Properties:
    """The level's properties, with each override that is not None."""
    if opt_level not in _LEVELS:
        raise RuntimeError(
            f'unknown opt_level {opt_level!r}; the levels are "O0", "O1", "O2" and "O3" '
            f"(the letter O, then a digit)"
        )
    given = {name: value for name, value in overrides.items() if value is not None}
    for name in given.keys() & {"patch_torch_functions", "keep_batchnorm_fp32", "master_weights"}:
        if str(given[name]) not in {"True", "False", "1", "0"}:
            raise ValueError(f"{name} must be True, False or None, but got {given[name]!r}")
        given[name] = str(given[name]) in {"True", "1"}
    if given.get("cast_model_type") not in {None, False, torch.float32, *NARROW}:
        raise ValueError(
            f"cast_model_type must be torch.float16, torch.bfloat16, torch.float32 or False, "
            f"but got {given['cast_model_type']!r}"
        )
    properties = dataclasses.replace(_LEVELS[opt_level], **given)
    _require_consistent(properties)
    return properties


def _require_consistent(properties: Properties) -> None:
    if properties.opt_level != "O1":
        if properties.patch_torch_functions:
            raise RuntimeError('patch_torch_functions=True goes only with opt_level="O1"')
        return
    conflicts = {
        "cast_model_type": properties.cast_model_type in NARROW,
        "keep_batchnorm_fp32": properties.keep_batchnorm_fp32 is not None,
        "master_weights": properties.master_weights is not None,
    }
    for name in filter(conflicts.get, conflicts):
        raise RuntimeError(
            f"{name}={getattr(properties, name)} does not go with O1, where all weights stay in "
            f'fp32; leave it out, or use opt_level="O2"'
        )
