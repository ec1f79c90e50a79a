"""Muon multiplies bf16 matrices in its step, for which PyTorch has no fast kernel on most CPUs."""

import contextlib
from collections.abc import Iterator

from torch.optim import Optimizer

from mezzo._config.policy import Policy
from mezzo._core import Dtype
from mezzo._extension import native
from mezzo._masters.weights import weights_of

_FOLLOW = Policy(rules=[{"class": "follow"}])


@contextlib.contextmanager
def on_fast_products(optimizer: Optimizer) -> Iterator[None]:
    """A Muon's step runs in a region that changes no op's type, and so only chooses its kernel.

    It goes by the name of the class, because many projects carry their own copy of Muon.
    """
    is_muon = any("muon" in cls.__name__.lower() for cls in type(optimizer).__mro__)
    with contextlib.ExitStack() as exits:
        if is_muon and native.widens(Dtype.bf16) and any(w.is_cpu for w in weights_of(optimizer)):
            exits.callback(native.enter_region(Dtype.bf16, _FOLLOW._native).restore)
        yield
