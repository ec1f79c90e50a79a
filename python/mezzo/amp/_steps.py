"""Gives a script's optimizers the fused step, and sees each of their steps end.

An optimizer gets no attribute, so its checkpoints, copies and pickles stay torch's. torch wraps the
`step` of each class to run its hooks, and schedulers keep that wrapper. So what is replaced is the
function inside the wrapper.
"""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mezzo._casting.ambient import ambient
from mezzo._compat import marks, patching, table
from mezzo._config.loss_scale import LossScale
from mezzo._config.policy import as_policy
from mezzo._config.settings import Settings
from mezzo._extension import NARROW, native
from mezzo._masters.weights import weights_of
from mezzo._optim.muon import on_fast_products
from mezzo._optim.outsiders import Bystanders, leads_to_mezzo
from mezzo._optim.rules import rule_of
from mezzo._optim.state import OptimizerState
from mezzo._optim.view import OptimizerView
from mezzo._parallel.ranks import Ranks
from mezzo.amp import _models
from mezzo.amp._diagnosis import witness
from mezzo.amp._own_scale import own_scale
from mezzo.amp._summary import tally

_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__
# The gradients are true ones by now. A script that went on under torch must not be stopped.
_NO_SCALE = LossScale(1, min_scale=1, max_scale=1, patience=2**62)
_SETTINGS = Settings("O1", "bf16", as_policy(None), None, _NO_SCALE, None, None)


class _Thread(threading.local):
    in_step = False  # One optimizer's step may call another's, or that of its base class.
    scaler: torch.amp.GradScaler | None = None  # Whose `step` is running.


_thread = _Thread()


class _State(OptimizerState):
    def __init__(self, optimizer: Optimizer) -> None:
        control = native.StepControl(_SETTINGS.options(), 1)
        super().__init__(optimizer, control, 0, _SETTINGS, Ranks(control), Bystanders(control))
        self.replaced_step = None
        self.own_step: Callable[..., Any] | None = None  # Set for the length of a step.

    @property
    def local_optimizer(self) -> Optimizer:
        return self.optimizer

    def take_parameters(self) -> None:
        """The script's own wrappers keep its processes in step."""
        weights = weights_of(self.optimizer)
        if not self.control.renew_parameters(self.member, weights):
            self._take(weights)

    def original_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self.own_step is not None
        return self.own_step(*args, **kwargs)


_states: weakref.WeakKeyDictionary[Optimizer, _State] = weakref.WeakKeyDictionary()


def can_fuse(optimizer: Optimizer) -> bool:
    if rule_of(optimizer) is None or leads_to_mezzo(optimizer):
        return False
    groups = optimizer.param_groups
    return not any(g.get("differentiable") or g.get("capturable") for g in groups) and all(
        weight.dtype == torch.float32
        and native.is_plain(weight)
        and (weight.is_cpu or weight.is_cuda)
        and (weight.grad is None or native.is_plain(weight.grad))
        for weight in weights_of(optimizer)
    )


@marks.passes_through
def _step(own_step: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    try:
        if torch.compiler.is_compiling() or not _is_ours(optimizer):
            return own_step(optimizer, *args, **kwargs)
        return _outermost_step(own_step, optimizer, *args, **kwargs)
    except BaseException as error:
        patching.hide_own_frames(error)
        raise


@marks.passes_through
def _outermost_step(own_step: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    _thread.in_step = True
    try:
        if _needs_engine(optimizer):
            return _step_on_engine(own_step, optimizer, *args, **kwargs)
        with on_fast_products(optimizer):
            result = own_step(optimizer, *args, **kwargs)
        _end_own_step(optimizer)
        return result
    finally:
        _thread.in_step = False


@marks.starts_no_graph
def _is_ours(optimizer: Optimizer) -> bool:
    is_on = ambient.policy is not None or _thread.scaler is not None
    return is_on and not _thread.in_step and not leads_to_mezzo(optimizer)


@marks.starts_no_graph
def _needs_engine(optimizer: Optimizer) -> bool:
    """With `fused=True`, a GradScaler leaves the scale and the skip to the optimizer."""
    if own_scale.is_on:
        return all(
            w.dtype not in NARROW and native.is_plain(w)
            for w in weights_of(optimizer)
            if w.requires_grad
        )
    found = getattr(optimizer, "found_inf", None)
    is_clean = found is None or (found.is_cpu and not found)
    return is_clean and getattr(optimizer, "grad_scale", None) is None and can_fuse(optimizer)


@marks.starts_no_graph
def _end_own_step(optimizer: Optimizer) -> None:
    found = getattr(optimizer, "found_inf", None)
    if found is None or found.is_cpu:
        end_step(optimizer, skipped=bool(found))
    else:
        end_step(optimizer, skipped=False, clip=-found)


@marks.starts_no_graph
def _step_on_engine(own_step: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    if optimizer not in _states:
        _states[optimizer] = _State(optimizer)
        if rule_of(optimizer) is not None:
            optimizer.register_state_dict_pre_hook(_await_check)
    state = _states[optimizer]
    state.take_parameters()
    if args and (args[0] is None or callable(args[0])):
        kwargs["closure"], *rest = args
        args = tuple(rest)
    state.own_step = functools.partial(own_step, optimizer, *args)
    view = _View(state, kwargs.pop("closure", None), kwargs)
    try:
        check = native.take_step(view, state.control, 0, None)
    finally:
        state.own_step = None
    if own_scale.is_on or witness.is_waiting:
        check = state.control.await_check()
    end_step(optimizer, skipped=not check.finite, clip=check.deferred_clip, fused=view.has_fused)
    if own_scale.is_on:
        # A run of skipped steps is for the control with the true scale to report.
        state.control.restore(native.ControlState(state.control.state()))
        own_scale.has_stepped |= check.finite
    elif _thread.scaler is None or not _thread.scaler.is_enabled():
        witness.after_step(skipped=not check.finite, scale=1, can_fall=False)
    return view.loss


class _View(OptimizerView):
    has_fused = False

    def evaluate(self) -> None:
        super().evaluate()
        own_scale.show_overflows(self._state.weights)

    def end_fusion(self) -> None:
        self.has_fused = True


def _await_check(optimizer: Optimizer) -> None:
    """On a GPU, the count of a skipped step is taken back only once the host has heard of it."""
    _states[optimizer].control.await_check()


def end_step(
    optimizer: Optimizer, *, skipped: bool, clip: torch.Tensor | None = None, fused: bool = False
) -> None:
    _models.end_step(weights_of(optimizer), skipped, clip)
    tally.note_step(skipped, clip, fused)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        _follow(optimizer)


@marks.starts_no_graph
def _follow(optimizer: Optimizer) -> None:
    own_scale.optimizers.add(optimizer)
    wrapper = inspect.unwrap(type(optimizer).step, stop=_is_wrapper)
    if not _is_wrapper(wrapper):
        return
    cell = wrapper.__closure__[_WRAPPER.co_freevars.index("func")]
    if getattr(cell.cell_contents, "func", None) is not _step:
        cell.cell_contents = functools.partial(_step, cell.cell_contents)


def _is_wrapper(function: object) -> bool:
    return getattr(function, "__code__", None) is _WRAPPER


@functools.cache
def install() -> None:
    patching.require(table.AMP_STEPS)
    register_optimizer_step_pre_hook(_before_step)


@contextlib.contextmanager
def under(scaler: torch.amp.GradScaler) -> Iterator[None]:
    install()
    outer, _thread.scaler = _thread.scaler, scaler
    try:
        yield
    finally:
        _thread.scaler = outer
