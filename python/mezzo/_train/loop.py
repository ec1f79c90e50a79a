"""What a training loop calls between forward and `optimizer.step()`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from mezzo._extension import native
from mezzo._masters import weights as _weights
from mezzo._optim.state import listed, state_of


@dataclasses.dataclass(frozen=True)
class Stats:
    loss_scale: float  # For the next backward pass.
    skipped: bool  # The last step.
    skipped_steps: int
    grad_norm: float  # In the last step, unscaled and before clipping.


@contextlib.contextmanager
def scale_loss(
    loss: torch.Tensor, optimizers: Optimizer | Sequence[Optimizer]
) -> Iterator[torch.Tensor]:
    """Yields the loss to call `backward` on. Name every optimizer whose weights it reaches."""
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"loss must be a tensor, but got {type(loss).__name__}")
    states = [state_of(optimizer) for optimizer in listed(optimizers, Optimizer, "optimizers")]
    by_control = {state.control: state for state in states}
    for state in by_control.values():
        state.synchronize()
    yield native.scale_loss(loss, list(by_control))


def master_params(optimizer: Optimizer) -> list[torch.Tensor]:
    """Tensors whose `.grad` are the true, unscaled gradients, in the optimizer's order.

    The step uses any change to them. Call it after each backward pass that you want to see.
    """
    state = state_of(optimizer)
    state.synchronize()
    pairs = zip(state.weights, state.control.master_params(state.member), strict=True)
    return [weight if _weights.is_sharded(weight) else master for weight, master in pairs]


def stats(optimizer: Optimizer) -> Stats:
    """The optimizer's `loss_scale`, `skipped`, `skipped_steps` and `grad_norm`."""
    return Stats(*state_of(optimizer).control.stats())


def grad(
    outputs: torch.Tensor | Sequence[torch.Tensor], inputs: Any, optimizer: Optimizer, **kwargs: Any
) -> Any:
    """`torch.autograd.grad` under the optimizer's loss scale. Returns true gradients.

    With a scale they are in fp32. An overflow shows as infinity, so that a loss made from them
    skips its step and lowers the scale.
    """
    scale = stats(optimizer).loss_scale
    if scale == 1 and state_of(optimizer).settings.dtype != "fp16":
        return torch.autograd.grad(outputs, inputs, **kwargs)
    on_gpu = any(output.is_cuda for output in tree_leaves(outputs))
    if on_gpu and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "mezzo.grad cannot be captured in a CUDA graph, where its loss scale would stay "
            "frozen; use bf16, which needs none"
        )
    with torch.enable_grad():
        scaled = tree_map_only(torch.Tensor, lambda output: widen(output) * scale, outputs)
    gradients = torch.autograd.grad(scaled, inputs, **kwargs)
    return tree_map_only(torch.Tensor, lambda gradient: widen(gradient) / scale, gradients)


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
