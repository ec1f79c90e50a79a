"""Finds the whole model that a module belongs to, for a script that has never named it.

Scopes have to be the same whether a script calls its model, a method such as `generate`, or the
model's parts one by one. A module does not know its parent, so all modules are looked through once.
"""

import collections
import gc
import weakref
from collections.abc import Iterator

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_roots = WeakIdKeyDictionary()


def modules_in(root: nn.Module) -> Iterator[nn.Module]:
    """Unlike `Module.modules`, it bears modules without a hash, such as dataclasses."""
    waiting, seen = [root], {id(root)}
    while waiting:
        yield (module := waiting.pop())
        for _, child in module._modules.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                waiting.append(child)


def weights_in(root: nn.Module) -> Iterator[Tensor]:
    for module in modules_in(root):
        yield from (weight for _, weight in module._parameters.items() if weight is not None)


def root_of(module: nn.Module) -> nn.Module:
    """The largest module that holds this one, inside the wrappers of DDP and `torch.compile`."""
    # A slice of a `Sequential` is made anew for each call, and so is many a loss.
    known = (_roots[each]() for each in modules_in(module) if each in _roots)
    root: nn.Module | None = next((each for each in known if each is not None), None)
    if root is not None and (module in _roots or _size(root) >= _size(module)):
        return root
    if next(weights_in(module), None) is None:
        return module
    root = max(map(inner_module, _ancestors(module)), key=_size)
    for each in (module, *modules_in(root)):
        _roots[each] = weakref.ref(root)
    return root


def _size(root: nn.Module) -> int:
    return sum(1 for _ in modules_in(root))


def _ancestors(module: nn.Module) -> list[nn.Module]:
    parents = collections.defaultdict(list)
    for each in gc.get_objects():
        if issubclass(type(each), nn.Module):
            for _, child in vars(each).get("_modules", {}).items():
                parents[id(child)].append(each)
    found = [module]
    for each in found:
        found.extend(parents.pop(id(each), ()))
    return found


def inner_module(module: nn.Module) -> nn.Module:
    """`module` without the wrappers of `torch.compile` and of data parallelism."""
    is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = dict(module._modules.items()).get("module" if is_parallel else "_orig_mod")
    return module if inner is None else inner_module(inner)
