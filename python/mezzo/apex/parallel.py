"""`apex.parallel`."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import distributed, nn
from torch.utils.hooks import unserializable_hook

from mezzo._masters.weights import parameter_of
from mezzo.apex import _missing

__all__ = ["DistributedDataParallel", "convert_syncbn_model"]

# Only its backward pass keeps a callback alive, so a pass that fails leaves no entry behind.
_queued: weakref.WeakValueDictionary[nn.Module, Callable[[], None]] = weakref.WeakValueDictionary()


class DistributedDataParallel(nn.Module):
    """Starts from rank 0's masters, and averages the gradients when a backward pass ends.

    Scripts count on what torch's class does not give: a pass may reach any of the weights, and
    need not follow one call of this wrapper. So `delay_allreduce` is always in force, and the
    arguments that only tune the overlap with backward change nothing.
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10_000_000,
        delay_allreduce: bool = False,
        shared_param: bool | None = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
    ) -> None:
        super().__init__()
        unsupported = {
            "retain_allreduce_buffers": retain_allreduce_buffers,
            "allreduce_communicators": allreduce_communicators is not None,
            "a sparse embedding": any(getattr(m, "sparse", None) is True for m in module.modules()),
        }
        for name in filter(unsupported.get, unsupported):
            raise NotImplementedError(
                f"{name} is not supported here; use torch.nn.parallel.DistributedDataParallel"
            )
        if not distributed.is_initialized():
            raise RuntimeError(
                "call torch.distributed.init_process_group before DistributedDataParallel"
            )
        self.module = module
        self.message_size = message_size
        self.allreduce_always_fp32 = allreduce_always_fp32
        self.gradient_average = gradient_average
        self.gradient_predivide_factor = gradient_predivide_factor
        self._reduces = True
        self._watched: dict[int, nn.Parameter] = {}
        for weight in module.parameters():
            _broadcast(weight)
        self._watch()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._watch()  # Weights may have been thawed.
        return self.module(*args, **kwargs)

    def disable_allreduce(self) -> None:
        self._reduces = False

    def enable_allreduce(self) -> None:
        self._reduces = True

    def _watch(self) -> None:
        reference = weakref.ref(self)

        def on_gradient(gradient: torch.Tensor) -> None:
            if (wrapper := reference()) is not None:
                wrapper._queue()

        for weight in self.module.parameters():
            if weight.requires_grad and self._watched.get(id(weight)) is not weight:
                self._watched[id(weight)] = weight
                weight.register_hook(unserializable_hook(on_gradient))

    def _queue(self) -> None:
        if self._reduces and self not in _queued:
            _queued[self] = callback = functools.partial(self._reduce)
            torch.autograd.Variable._execution_engine.queue_callback(callback)

    @torch.no_grad()
    def _reduce(self) -> None:
        del _queued[self]
        weights = [weight for weight in self.module.parameters() if weight.requires_grad]
        reached = torch.tensor([w.grad is not None for w in weights], device=weights[0].device)
        reached = reached.int()
        distributed.all_reduce(reached)
        gradients = []
        for weight in (w for w, count in zip(weights, reached.tolist(), strict=True) if count):
            if weight.grad is None:  # Only other ranks have used it.
                weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
            gradients.append((weight.dtype, weight.grad))
        before = self.gradient_predivide_factor
        after = distributed.get_world_size() / before if self.gradient_average else 1
        for dtype, bucket in _buckets(gradients, self.message_size):
            wire = (
                torch.promote_types(dtype, torch.float32) if self.allreduce_always_fp32 else dtype
            )
            flat = torch.cat([gradient.flatten().to(wire) for gradient in bucket]).div_(before)
            distributed.all_reduce(flat)
            parts = flat.div_(after).split([gradient.numel() for gradient in bucket])
            for gradient, part in zip(bucket, parts, strict=True):
                gradient.copy_(part.view(gradient.shape))


def _broadcast(weight: nn.Parameter) -> None:
    parameter = parameter_of(weight, exact=False)
    values = (parameter.value() if weight.is_floating_point() else weight.detach()).contiguous()
    distributed.broadcast(values, 0)
    parameter.load(values)


def _buckets(
    gradients: list[tuple[torch.dtype, torch.Tensor]], size: int
) -> Iterator[tuple[torch.dtype, list[torch.Tensor]]]:
    """Lists of one type, each closed once it has `size` elements."""
    for dtype in dict.fromkeys(dtype for dtype, _ in gradients):
        bucket, count = [], 0
        for gradient in (gradient for its_type, gradient in gradients if its_type == dtype):
            bucket.append(gradient)
            count += gradient.numel()
            if count >= size:
                yield dtype, bucket
                bucket, count = [], 0
        if bucket:
            yield dtype, bucket


def convert_syncbn_model(
    module: nn.Module, process_group: Any = None, channel_last: bool = False
) -> nn.Module:
    """Returns `module` with a `torch.nn.SyncBatchNorm` for each batch norm, on the same weights.

    Args:
        module: The model.
        process_group: The processes that share their statistics. By default all of them.
        channel_last: Is not supported.

    Example:
        model = convert_syncbn_model(model)
    """
    if channel_last:
        raise NotImplementedError(
            "channel_last is not supported; keep the channels in dimension 1, and use "
            "model.to(memory_format=torch.channels_last)"
        )
    converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
    return converted


if not TYPE_CHECKING:
    __getattr__ = _missing.refuser("apex.parallel")
