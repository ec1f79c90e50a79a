"""How `initialize` converts a weight depends on whether that weight is trained."""

import contextlib
from collections.abc import Iterator, Mapping

from torch import nn


@contextlib.contextmanager
def requiring_grad(flags: Mapping[nn.Parameter, bool]) -> Iterator[None]:
    """Gives each weight its flag as `requires_grad` for a while."""
    before = {weight: weight.requires_grad for weight in flags}
    try:
        for weight, flag in flags.items():
            weight.requires_grad_(flag)
        yield
    finally:
        for weight, flag in before.items():
            weight.requires_grad_(flag)
