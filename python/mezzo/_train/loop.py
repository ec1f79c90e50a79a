"""What a training loop calls between forward and `optimizer.step()`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from mezzo._compat import marks
from mezzo._extension import native
from mezzo._masters.gradient_hooks import differentiate_scaled
from mezzo._masters.weights import is_sharded
from mezzo._optim.state import state_of
from mezzo._pickles import public_in
from mezzo._train.arguments import listed


@public_in("mezzo.pickling")
@dataclasses.dataclass(frozen=True)
class Stats:
    """What `stats` returns.

    Attributes:
        loss_scale: The scale of the next backward pass.
        skipped: Whether the last step was skipped.
        skipped_steps: How many steps have been skipped in all.
        grad_norm: The L2 norm of the last step's gradients, unscaled and before clipping.
    """

    loss_scale: float
    skipped: bool
    skipped_steps: int
    grad_norm: float


@public_in("mezzo")
@marks.never_inlined
@contextlib.contextmanager
@marks.starts_no_graph
def scale_loss(
    loss: torch.Tensor, optimizers: Optimizer | Sequence[Optimizer]
) -> Iterator[torch.Tensor]:
    """Multiplies a loss by the loss scale, so that small gradients do not become zero in fp16.

    Args:
        loss: The loss.
        optimizers: Every initialized optimizer whose weights the loss reaches.

    Yields:
        The tensor to call `backward` on. Without a loss scale, as in bf16, that is `loss` itself.

    Example:
        with mezzo.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
    """
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"loss must be a tensor, but got {type(loss).__name__}")
    states = [state_of(optimizer) for optimizer in listed(optimizers, Optimizer, "optimizers")]
    by_control = {state.control: state for state in states}
    for state in by_control.values():
        state.synchronize()
        if state.control.scales and not state.shards:  # FSDP's gathered weights are its own.
            state.bystanders.look_behind(loss)
    yield native.scale_loss(loss, list(by_control))


@public_in("mezzo")
@marks.breaks_graph
def master_params(optimizer: Optimizer) -> list[torch.Tensor]:
    """Gives access to the true, unscaled gradients between a backward pass and the step.

    The step uses any change that you make to them. Call it again after each backward pass.

    Args:
        optimizer: An initialized optimizer.

    Returns:
        One tensor for each of its parameters, in its order, whose `.grad` is the true gradient.

    Example:
        torch.nn.utils.clip_grad_value_(mezzo.master_params(optimizer), 0.5)
    """
    state = state_of(optimizer)
    state.synchronize()
    pairs = zip(state.weights, state.control.master_params(state.member), strict=True)
    return [weight if is_sharded(weight) else master for weight, master in pairs]


@public_in("mezzo")
@marks.breaks_graph
def stats(optimizer: Optimizer) -> Stats:
    """Tells how the last step went. On a GPU it waits for that step.

    Args:
        optimizer: An initialized optimizer.

    Returns:
        An object with the attributes `loss_scale`, `skipped`, `skipped_steps` and `grad_norm`.

    Example:
        optimizer.step()
        if not mezzo.stats(optimizer).skipped:
            scheduler.step()
    """
    latest = state_of(optimizer).control.stats()
    return Stats(latest.loss_scale, latest.skipped, latest.skipped_steps, latest.grad_norm)


@public_in("mezzo")
@marks.breaks_graph
def grad(
    outputs: torch.Tensor | Sequence[torch.Tensor], inputs: Any, optimizer: Optimizer, **kwargs: Any
) -> Any:
    """Runs `torch.autograd.grad` under the optimizer's loss scale, and unscales the result.

    Args:
        outputs: What to differentiate.
        inputs: The tensors by which to differentiate it.
        optimizer: The initialized optimizer whose loss scale is used.
        kwargs: For `torch.autograd.grad`, such as `create_graph`.

    Returns:
        The true gradients, which are in fp32 if there is a scale. An overflow shows as infinity,
        so that a loss that is made from them skips its step and lowers the scale.

    Example:
        (slope,) = mezzo.grad(critic(x).sum(), x, optimizer, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
    """
    state, scale = state_of(optimizer), stats(optimizer).loss_scale
    state.control.forget_clearing()
    if scale == 1 and state.settings.dtype != "fp16":
        return torch.autograd.grad(outputs, inputs, **kwargs)
    on_gpu = any(output.is_cuda for output in tree_leaves(outputs))
    if on_gpu and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "mezzo.grad cannot be captured in a CUDA graph, where its loss scale would stay "
            "frozen; use bf16, which needs none"
        )
    state.synchronize()
    return differentiate_scaled(
        torch.autograd.grad, scale, state.control, outputs, inputs, **kwargs
    )
