"""`FP16_Optimizer`: masters and a loss scale for a model that the script has cast itself."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from mezzo._extension import native
from mezzo._masters.weights import parameter_of, weights_of
from mezzo._pickles import public_in
from mezzo.apex import _backward
from mezzo.apex._scaler import Saved, Scaler

_KEYS = ("loss_scaler", "dynamic_loss_scale", "optimizer_state_dict", "fp32_from_fp16")


@public_in("mezzo.apex.fp16_utils")
class FP16_Optimizer:  # noqa: N801
    """Wraps `init_optimizer`, which is untouched until first used, and is kept as `.optimizer`.

    `dynamic_loss_args` may hold `init_scale`, `scale_factor`, `scale_window`, `min_loss_scale`
    and `max_loss_scale`.
    """

    def __init__(
        self,
        init_optimizer: Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        if not isinstance(init_optimizer, Optimizer):
            raise TypeError(f"expected a torch Optimizer, but got {type(init_optimizer).__name__}")
        _backward.require_preparable(init_optimizer)
        self.optimizer = init_optimizer
        self.verbose = verbose
        self.overflow = False  # Of the gradients since they were last cleared.
        self._dynamic_args = dict(dynamic_loss_args or {})
        self.loss_scaler = self._new_scaler("dynamic" if dynamic_loss_scale else static_loss_scale)

    def _new_scaler(self, loss_scale: float | str) -> Scaler:
        arguments = self._dynamic_args
        ceiling = max(arguments.get("init_scale", 0), 2.0**24)
        return Scaler(loss_scale, **{"max_loss_scale": ceiling} | arguments)

    @property
    def _stepper(self) -> _backward.Stepper:
        stepper = _backward.prepare(self.optimizer)
        stepper.report = print if self.verbose else lambda message: None
        return stepper

    @property
    def dynamic_loss_scale(self) -> bool:
        return self.loss_scaler.dynamic

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        self.loss_scaler._loss_scale = scale

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    def zero_grad(self, set_grads_to_None: bool = False) -> None:  # noqa: N803
        Optimizer.zero_grad(self.optimizer, set_grads_to_None)  # An old subclass takes no flag.

    def backward(
        self, loss: torch.Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        """Takes the place of `loss.backward()`."""
        stepper = self._stepper
        if stepper.overflow and stepper.scan().finite:  # Those gradients have been cleared.
            stepper.overflow = None
        delay = not update_master_grads
        with _backward.scaled_pass(loss, [stepper], self.loss_scaler, delay=delay) as scaled:
            scaled.backward(retain_graph=retain_graph)
        self.overflow = stepper.overflow is not None

    def update_master_grads(self) -> None:
        """Unscales the gradients of passes with `update_master_grads=False`."""
        stepper = self._stepper
        if stepper.delayed is not None:
            stepper.end_delay()
            self.overflow = stepper.overflow is not None

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> float:
        """Returns the norm of the true gradients before clipping, or -1 after an overflow."""
        self.update_master_grads()
        if self.overflow:
            return -1
        weights = weights_of(self.optimizer)
        return torch.nn.utils.clip_grad_norm_(weights, max_norm, norm_type).item()

    def inspect_master_grad_data(self) -> list[list[torch.Tensor | None]] | None:
        """The true gradients of each group, or None after an overflow."""
        self.update_master_grads()
        groups = self.param_groups
        return None if self.overflow else [[w.grad for w in group["params"]] for group in groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Is skipped after an overflow. A closure calls `backward` of this object."""
        self.update_master_grads()
        return self.optimizer.step() if closure is None else self.optimizer.step(closure)

    def _with_masters(self) -> list[list[native.Parameter]]:
        has_master = self._stepper.has_master
        return [
            [parameter_of(w, True) for w in group["params"] if w.requires_grad and has_master(w)]
            for group in self.param_groups
        ]

    def state_dict(self) -> dict[str, Any]:
        """Has apex's keys, and only plain values and tensors."""
        masters = [[parameter.value() for parameter in group] for group in self._with_masters()]
        inner = self.optimizer.state_dict()
        del inner["mezzo"]  # It holds the masters too.
        return {
            "loss_scaler": self.loss_scaler.save(),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": True,
            "optimizer_state_dict": inner,
            "fp32_from_fp16": masters,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes back what `state_dict` gave, here or under apex."""
        if missing := [key for key in _KEYS if key not in state_dict]:
            raise ValueError(
                f"this is not an FP16_Optimizer's state dict: it lacks the keys {missing}; load a "
                f"plain optimizer's with .optimizer.load_state_dict"
            )
        saved = Saved.read(state_dict["loss_scaler"], "loss_scaler")
        groups, masters = self._with_masters(), state_dict["fp32_from_fp16"]
        stored = [[tuple(master.shape) for master in group] for group in masters]
        if stored != [[tuple(parameter.weight.shape) for parameter in group] for group in groups]:
            raise ValueError(
                "the checkpoint's masters do not have the shapes of this optimizer's 16-bit "
                "weights. Nothing was loaded; build and cast the model as it was when saved"
            )
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        for group, values in zip(groups, masters, strict=True):
            for parameter, master in zip(group, values, strict=True):
                parameter.load(master.detach().float())
        self.loss_scaler = self._new_scaler("dynamic" if state_dict["dynamic_loss_scale"] else 1)
        self.loss_scaler.restore(saved)
        self.overflow = bool(state_dict.get("overflow"))

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("an FP16_Optimizer cannot be pickled whole; save its state_dict()")
