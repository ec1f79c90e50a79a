"""Makes inputs with a fan-in of thousands from the small samples of PyTorch's OpInfo.

A stretch repeats some tensors along one axis each, or multiplies a whole-number argument such as a
window, a padding or an output size, or does both. Repeating keeps values in the op's domain, and
makes indices repeat. Nothing here knows any op: a stretch that the op refuses is dropped.
"""

import dataclasses
import itertools

import torch
from torch.utils._pytree import tree_leaves, tree_map

FAN_IN = 2048
MOST_ELEMENTS = 60_000
REFUSALS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError)


@dataclasses.dataclass(frozen=True)
class Stretch:
    axes: tuple[tuple[int, int], ...] = ()  # Each is a tensor's number, and an axis of it.
    argument: int | str | None = None  # A position or a keyword.
    channels_last: bool = False

    def apply(self, arguments, factor):
        numbers = itertools.count()

        def repeated(tensor):
            number = next(numbers)
            counts = [factor if (number, a) in self.axes else 1 for a in range(tensor.dim())]
            result = tensor.detach().repeat(counts) if factor in counts else tensor.detach()
            if self.channels_last and tensor.dim() in (4, 5):
                result = result.movedim(1, -1).contiguous().movedim(-1, 1)
            return result.requires_grad_(tensor.requires_grad)

        result = tree_map(lambda leaf: repeated(leaf) if is_dense(leaf) else leaf, arguments)
        if self.argument is not None:
            value = arguments[self.argument]
            is_list = isinstance(value, list | tuple)
            result[self.argument] = tuple(n * factor for n in value) if is_list else value * factor
        return result


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def dense_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if is_dense(leaf)]


def arguments_of(sample):
    """By position or keyword."""
    return dict(enumerate((sample.input, *sample.args))) | sample.kwargs


def call(op, arguments):
    by_position = [value for key, value in arguments.items() if isinstance(key, int)]
    return op(*by_position, **{k: value for k, value in arguments.items() if isinstance(k, str)})


def is_size(name, value):
    numbers = value if isinstance(value, list | tuple) else [value]
    scales = name == "scale_factor" and value is not None
    return scales or (all(type(n) is int for n in numbers) and max(numbers, default=0) > 0)


def stretches_of(arguments):
    tensors = dense_tensors(arguments)[:5]
    found = []
    for size in sorted({size for tensor in tensors for size in tensor.shape}):
        choices = [
            [(), *[((number, axis),) for axis, n in enumerate(tensor.shape) if n == size]]
            for number, tensor in enumerate(tensors)
        ]
        found += [Stretch(sum(axes, ())) for axes in itertools.product(*choices) if any(axes)]
    dimensions = tensors[0].dim() if tensors else 0
    last_axes = [
        tuple((0, dimensions - 1 - i) for i in range(n)) for n in range(min(dimensions, 3) + 1)
    ]
    for name in (name for name, value in arguments.items() if is_size(name, value)):
        found += [Stretch(axes, name) for axes in last_axes]
    if dimensions in (4, 5):
        found += [dataclasses.replace(stretch, channels_last=True) for stretch in found]
    return found


@torch.no_grad()
def stretched(op, arguments, stretch):
    """The arguments, stretched until some tensor has grown by FAN_IN. None if the op refuses."""
    # Overlapping windows need the square of their fan-in.
    most = MOST_ELEMENTS * (8 if stretch.axes and stretch.argument is not None else 1)
    first = None
    for factor in (2**power for power in range(FAN_IN.bit_length())):
        larger = stretch.apply(arguments, factor)
        try:
            sizes = [tensor.numel() for tensor in dense_tensors((larger, call(op, larger)))]
        except REFUSALS:
            return None
        first = first or sizes
        growth = max(now / max(before, 1) for now, before in zip(sizes, first, strict=False))
        if growth >= FAN_IN or sum(sizes) > most or len(sizes) > 100:
            break
    return larger if growth > 1 else None
