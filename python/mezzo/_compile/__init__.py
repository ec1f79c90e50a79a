"""Makes torch.compile follow regions.

Note [Regions under torch.compile]
Ops are cast in the dispatcher while AOT autograd traces them, as with `torch.autocast`, so all that
is needed is that the right region is on at that time. There are two ways for it to get there:

- A region *around* a graph is entered by ordinary Python, since Dynamo leaves mezzo's own frames
  alone (`marks`). Each graph is guarded on it, and it is part of the key of the caches on disk.
- A region *inside* a graph is a pair of nodes (`switches`), which `tracer` puts there.

`dynamo` ties both into torch. This file does not import Dynamo, which takes seconds.
"""

from torch import nn

from mezzo._compat import patching, table
from mezzo._extension import native


def install() -> None:
    """May be called in the middle of a trace, whose remaining steps then get the patches."""
    patching.install(table.COMPILE, _wrappers, _concerns_mezzo)


def _wrappers() -> dict[str, patching.Wrapper]:
    from mezzo._compile import dynamo

    dynamo.register_functions()
    return dynamo.WRAPPERS


def _concerns_mezzo(*args: object) -> bool:
    modules = (module for arg in args if isinstance(arg, nn.Module) for module in arg.modules())
    return native.current_region() is not None or any("_mezzo" in vars(each) for each in modules)
