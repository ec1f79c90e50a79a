"""Turns a model into plain fp32 PyTorch for the time of an export.

No tensor of the model is written to: the exporter sees only copies.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from mezzo._extension import NARROW, native
from mezzo._masters.weights import parameter_of
from mezzo._train.temporary import make_plain, require_whole, restoring


@contextlib.contextmanager
def as_plain_fp32(model: nn.Module) -> Iterator[dict[int, torch.Tensor]]:
    """Meanwhile `model` is in eval mode, outside any region, and holds copies of its masters.

    Yields the copies by the `id` of their originals, which a closure or a tuple may still hold.
    """
    require_whole(model, "export")
    modules = list(model.modules())
    devices = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    with contextlib.ExitStack() as undo:
        undo.callback(native.leave_regions().restore)
        undo.enter_context(torch.random.fork_rng(devices))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        undo.enter_context(restoring(modules))
        copies = {id(t): _copy_of(t) for t in (*model.parameters(), *model.buffers())}
        for module in modules:
            make_plain(module, copies)
        # Only now, since some modules merge weights in place when their mode changes.
        model.eval()
        yield copies


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    is_narrow = tensor.dtype in NARROW
    if not isinstance(tensor, nn.Parameter):
        return tensor.detach().float() if is_narrow else tensor.detach().clone()
    values = parameter_of(tensor, exact=False).value() if is_narrow else tensor.clone()
    return nn.Parameter(values, tensor.requires_grad)
