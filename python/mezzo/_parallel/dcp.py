"""An optimizer's checkpoint for `torch.distributed.checkpoint`. docs/formats.md has the format.

Its `get_state_dict` keeps only "state" and "param_groups", and takes no hooks. So when it is the
caller, mezzo's entry moves into those two.
"""

import sys
import traceback
import warnings
from typing import Any

import torch

from mezzo._compat import patching, table
from mezzo._parallel.strategy import Member

KEY = "mezzo"
_MASTER = "mezzo_master"
_CALLER = table.DISTRIBUTED_CHECKPOINT.module


def is_wanted() -> bool:
    """Only the stack tells who asks, since `get_state_dict` calls a plain `state_dict()`.

    Scripts import that function by name before mezzo could wrap it. A patch of a private function
    beneath it would lose the masters silently if torch renamed that one. And using this layout
    always would change the format that programs read.
    """
    frames = traceback.walk_stack(None) if _CALLER in sys.modules else ()
    return any(frame.f_globals.get("__name__") == _CALLER for frame, _ in frames)


def _viewed(entries: dict[str, Any], old: torch.dtype, new: torch.dtype) -> dict[str, Any]:
    masters = {key: value for key, value in entries.items() if key.endswith(f".{_MASTER}")}
    return {key: value.view(new) for key, value in masters.items() if value.dtype == old}


def _broadcast(
    original: Any, full: dict[str, Any], local: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    """For `broadcast_from_rank0`. Neither gloo nor NCCL sends int16, but both copy any fp16."""
    original(full | _viewed(full, torch.int16, torch.float16), local, *args, **kwargs)
    local.update(_viewed(local, torch.float16, torch.int16))


def fold(state: Member, stored: dict[str, Any]) -> None:
    # Before it broadcasts, the caller asks for this layout.
    feature = table.DISTRIBUTED_CHECKPOINT
    patching.require(feature)
    patching.install(feature, lambda: {"_broadcast_state_dict": _broadcast}, lambda *_: True)
    extras = stored.pop(KEY)
    del extras["shapes"]
    masters = {i: m for i, m in extras["masters"].items() if state.weights[i].requires_grad}
    for index, master in masters.items():
        stored["state"][index] = stored["state"].get(index, {}) | {_MASTER: master}
    for saved, live in zip(stored["param_groups"], state.optimizer.param_groups, strict=True):
        saved[KEY] = extras | {"masters": len(masters)}
        live[KEY] = None  # Of a flattened checkpoint, only keys that the group has come back.


def keys_of(stored: dict[str, Any]) -> list[Any]:
    return [key for group in stored["param_groups"] for key in group["params"]]


def unfold(stored: dict[str, Any]) -> None:
    """Changes `stored`, but nothing inside it."""
    groups = stored.get("param_groups", [])
    extras = next((group[KEY] for group in groups if group.get(KEY) is not None), None)
    if extras is None:
        return
    entries, masters = dict(stored["state"]), {}
    for index, key in enumerate(keys_of(stored)):
        entry = dict(entries.pop(key, None) or {})
        if _MASTER in entry:
            masters[index] = entry.pop(_MASTER)
        if entry:
            entries[key] = entry
    if extras.get("masters") and not masters:
        warnings.warn(
            "the checkpoint was saved with masters, but they have not reached the optimizer, so "
            "the run goes on from its 16-bit weights. That happens with "
            "flatten_optimizer_state_dict=True; to change the level or the type, load what "
            "mezzo.fp32_state_dict(model) gave",
            stacklevel=4,
        )
    stored["state"] = entries
    stored["param_groups"] = [{k: v for k, v in group.items() if k != KEY} for group in groups]
    stored.setdefault(KEY, extras | {"shapes": [], "masters": masters})
