"""cuDNN reads an RNN's weights from one block of memory, and copies them at each call if split."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

from torch import nn

from mezzo._masters.weights import find_parameter, own_weights


@contextlib.contextmanager
def kept_flat(modules: Iterable[nn.Module]) -> Iterator[None]:
    """For a block of code that gives weights a new type, and with it new memory."""
    rnns = [module for module in modules if isinstance(module, nn.RNNBase)]
    blocks = {rnn: _Block.of(rnn) for rnn in rnns}
    yield
    for rnn, block in blocks.items():
        if block is not None and _Block.of(rnn) is None:
            block.gather()  # torch's own method declines bf16, although cuDNN takes it.
            rnn.flatten_parameters()


@dataclasses.dataclass
class _Block:
    size: int  # In elements. cuDNN also reads the gaps between the weights, as biases of zero.
    offsets: dict[nn.Parameter, int]

    @classmethod
    def of(cls, rnn: nn.RNNBase) -> "_Block | None":
        weights = list(own_weights(rnn).values())
        if not all(type(w) is nn.Parameter and w.is_contiguous() for w in weights):
            return None
        if len({weight.untyped_storage().data_ptr() for weight in weights}) != 1:
            return None
        size = weights[0].untyped_storage().nbytes() // weights[0].element_size()
        # A far larger block is someone else's.
        if weights[0].is_meta or size > 2 * sum(weight.numel() for weight in weights):
            return None
        return cls(size, {weight: int(weight.storage_offset()) for weight in weights})

    def gather(self) -> None:
        first = next(iter(self.offsets))
        if any(weight.dtype != first.dtype for weight in self.offsets):
            return
        block = first.new_zeros(self.size)
        for weight, offset in self.offsets.items():
            weight.data = block[offset : offset + weight.numel()].view_as(weight).copy_(weight.data)
            if (parameter := find_parameter(weight)) is not None:
                parameter.follow_weight()
