"""`apex.optimizers`: torch's optimizers, with apex's arguments, defaults and checkpoints."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import SGD, Adam
from torch.optim.optimizer import ParamsT

from mezzo._extension import NARROW
from mezzo._masters.weights import weights_of
from mezzo._optim.rules import inherit_rule
from mezzo.apex import _backward, _missing

__all__ = ["FusedAdam", "FusedSGD"]


class FusedAdam(Adam):
    """AdamW, or Adam without `adam_w_mode`. 16-bit weights get fp32 masters and moments."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        *,
        max_grad_norm: float = 0.0,
    ) -> None:
        if max_grad_norm > 0:
            raise NotImplementedError(
                "FusedAdam does not clip; leave max_grad_norm out, and before each step call "
                "torch.nn.utils.clip_grad_norm_(amp.master_params(optimizer), max_grad_norm)"
            )
        options: dict[str, Any] = {"capturable": capturable, "decoupled_weight_decay": adam_w_mode}
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)
        self.defaults |= {"bias_correction": bias_correction, "set_grad_none": set_grad_none}
        _fill_groups(self.param_groups, self.defaults)
        if any(weight.dtype in NARROW for weight in weights_of(self)):
            _backward.prepare(self)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)

    def _init_group(self, group: dict[str, Any], *lists: list[torch.Tensor]) -> Any:
        has_complex = super()._init_group(group, *lists)  # type: ignore[no-untyped-call]
        if not group["bias_correction"]:
            counts = lists[-1]
            for index, count in enumerate(counts):
                count.add_(1)
                counts[index] = torch.full_like(count, math.inf)  # Where both corrections are 1.
        return has_complex

    def __setstate__(self, state: dict[str, Any]) -> None:
        _fill_groups(state["param_groups"], state.get("defaults") or self.defaults)
        for group in state["param_groups"]:
            count = float(group.pop("step", 0))  # apex counts by group.
            for weight in group["params"]:
                if state["state"].get(weight):
                    state["state"][weight].setdefault("step", count)
        super().__setstate__(state)  # type: ignore[no-untyped-call]


class FusedSGD(SGD):
    """SGD. `materialize_master_grads` changes no result."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        if wd_after_momentum:
            raise NotImplementedError(
                "wd_after_momentum is not supported; leave it out, or use timm.optim.SGDW"
            )
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)
        self.defaults["set_grad_none"] = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)


inherit_rule(FusedAdam, when=lambda adam: all(g["bias_correction"] for g in adam.param_groups))
inherit_rule(FusedSGD)


def _fill_groups(groups: list[dict[str, Any]], defaults: dict[str, Any]) -> None:
    for group in groups:
        group.update(defaults | group)


if not TYPE_CHECKING:
    __getattr__ = _missing.refuser("apex.optimizers")
