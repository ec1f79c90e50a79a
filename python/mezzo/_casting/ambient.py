"""What `mezzo.amp.install` has asked for, on behalf of code that knows nothing of mezzo."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from mezzo._casting.roots import weights_in
from mezzo._compat import marks
from mezzo._config.policy import Policy
from mezzo._core import Dtype
from mezzo._extension import NARROW, native


def is_recorded() -> bool:
    """Whether the ops go into a graph that will run without mezzo."""
    jit: Any = torch.jit
    return marks.is_exporting() or bool(jit.is_tracing())


def _is_in_fp32(model: nn.Module) -> bool:
    """One with 16-bit weights has chosen its types, and its caller counts on them."""
    dtypes = {weight.dtype for weight in weights_in(model)}
    return torch.float32 in dtypes and dtypes.isdisjoint(NARROW)


@dataclasses.dataclass
class Ambient:
    policy: Policy | None = None  # If there is one, `torch.autocast` enters a region with it.
    dtype: Dtype | None = None  # In place of the script's own.
    has_autocast: bool = False  # Whether the script has turned mixed precision on by itself.

    def facts(self) -> tuple[object, ...]:
        """What a compiled graph depends on."""
        if self.policy is None:
            return ()
        if self.dtype is None:
            return (self.policy._native.toml,)
        return (self.policy._native.toml, self.dtype.name, self.has_autocast)

    def awaits_model(self) -> bool:
        return (
            self.dtype is not None
            and not self.has_autocast
            and native.current_region() is None
            and not is_recorded()
        )

    @marks.starts_no_graph
    def needs_region(self, module: nn.Module) -> bool:
        """Whether a call of `module` that is made now has to turn mixed precision on."""
        is_plain = not isinstance(module, torch.jit.ScriptModule) and "_mezzo" not in vars(module)
        return self.awaits_model() and is_plain and _is_in_fp32(module)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before = dict(vars(self))
        self.policy = self.dtype = None
        try:
            yield
        finally:
            vars(self).update(before)


ambient = Ambient()
