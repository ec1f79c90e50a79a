"""Turns a model into plain fp32 PyTorch for the time of an export.

No tensor of the model is written to: the exporter sees only copies.
"""

from collections.abc import Callable

import torch
from torch import nn

from mezzo._extension import NARROW, native
from mezzo._masters.weights import parameter_of
from mezzo._snapshot import Snapshot
from mezzo._train.temporary import make_plain, require_whole


def run_as_plain_fp32(model: nn.Module, job: Callable[[dict[int, torch.Tensor]], None]) -> None:
    """Meanwhile `model` is in eval mode, outside any region, and holds copies of its masters.

    `job` gets the copies by the `id` of their originals, which a closure or a tuple may still hold.
    This is no context manager, because Ctrl-C can land between a block and its exit.
    """
    require_whole(model, "export")
    modules = list(model.modules())
    devices = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    snapshot, thread = Snapshot(modules), native.ThreadState.capture()

    def put_back() -> None:
        snapshot.put_back()
        thread.restore()

    try:
        native.leave_regions()
        with torch.random.fork_rng(devices), torch.inference_mode(False), torch.no_grad():
            copies = {id(t): _copy_of(t) for t in (*model.parameters(), *model.buffers())}
            for module in modules:
                make_plain(module, copies)
            # Only now, since some modules merge weights in place when their mode changes.
            model.eval()
            job(copies)
        put_back()
    except BaseException:
        put_back()
        raise


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    is_narrow = tensor.dtype in NARROW
    if not isinstance(tensor, nn.Parameter):
        return tensor.detach().float() if is_narrow else tensor.detach().clone()
    values = parameter_of(tensor, exact=False).value() if is_narrow else tensor.clone()
    return nn.Parameter(values, tensor.requires_grad)
