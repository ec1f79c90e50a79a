"""Gives a build of torch for the CPU a simulated CUDA device, which device.h describes.

Import it before torch, or pass `-p simulated_cuda --device=cuda` to pytest.
"""

import collections
import contextlib
import ctypes
import dataclasses
import sys
import warnings
from pathlib import Path

LIBRARY = Path(__file__).parents[2] / "build/release/tests/simulator/libsimulated_cuda.so"

if "torch" in sys.modules:
    raise ImportError("import simulated_cuda before torch, which looks for its devices only once")
if not LIBRARY.exists():
    raise ImportError(f"{LIBRARY} is missing; build it with `cmake --build --preset release`")
ctypes.CDLL(str(LIBRARY), ctypes.RTLD_GLOBAL)

import cuda_only_ops  # noqa: E402
import torch  # noqa: E402

_device = torch.ops.simulator
_kernels = set(_device.install())


@dataclasses.dataclass
class Launch:
    name: str
    bytes: int  # Of its inputs and results. mezzo's own kernels report 0.
    types: list[torch.dtype]  # Of its inputs.


@dataclasses.dataclass
class Log:
    launches: list[Launch] = dataclasses.field(default_factory=list)
    waits: list[str] = dataclasses.field(default_factory=list)  # Of the host for the device.
    stream_waits: int = 0  # Of one stream for another.

    @property
    def counts(self):
        return collections.Counter(launch.name for launch in self.launches)


@contextlib.contextmanager
def log():
    """Yields a `Log`, which is filled when the block ends."""
    result = Log()
    _device.exchange_log(True)
    try:
        yield result
    finally:
        for kind, *words in map(str.split, _device.exchange_log(False)):
            if kind == "launch":
                types = [getattr(torch, name) for name in words[2:]]
                result.launches.append(Launch(words[0], int(words[1]), types))
            elif kind == "wait":
                result.waits.append(words[0])
            else:
                result.stream_waits += 1


def refuse_missing_types():
    """From now on a kernel refuses each 16-bit type that torch's own OpInfo says CUDA lacks."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

    forward, backward = collections.defaultdict(set), collections.defaultdict(set)
    for op in op_db:  # What any variant of an op has.
        name = op.aten_name.rpartition(".")[2]
        forward[name] |= op.supported_dtypes("cuda")
        if op.supports_autograd:
            backward[name] |= op.supported_backward_dtypes("cuda")
    for kernel in _kernels:
        bare = kernel.removeprefix("_").removesuffix("_ex")
        if "backward" in bare:
            owner = max(
                (name for name in backward if bare.startswith(f"{name}_")), default="", key=len
            )
            types = backward.get(owner)
        else:
            types = forward.get(bare)
        for dtype in {torch.float16, torch.bfloat16} - types if types else ():
            _device.refuse(kernel, dtype)


class Stream:
    def __init__(self, *, number=None):
        self.number = _device.new_stream() if number is None else number

    def wait_stream(self, other):
        _device.wait_for_stream(self.number, other.number)


@contextlib.contextmanager
def _on_stream(stream):
    outer = _device.current_stream()
    _device.set_stream(stream.number)
    try:
        yield
    finally:
        _device.set_stream(outer)


class CUDAGraph:
    number = None

    def replay(self):
        _device.replay(self.number)


@contextlib.contextmanager
def _capturing(graph, stream=None):
    _device.synchronize()
    with _on_stream(stream or Stream()):
        _device.begin_capture()
        try:
            yield
        finally:
            graph.number = _device.end_capture()


def _copy_of(storage, device):
    """This build's storages cannot be made on a GPU, but its tensors can."""
    return (
        torch.empty(0, dtype=torch.uint8, device=storage.device)
        .set_(storage)
        .to(device, copy=True)
        .untyped_storage()
    )


def _restore(storage, location):
    return _copy_of(storage, location) if location.startswith("cuda") else None


_TORCH_CUDA = {
    "CUDAGraph": CUDAGraph,
    "Stream": Stream,
    "_exchange_device": lambda index: 0,
    "_lazy_init": lambda: None,
    "_maybe_exchange_device": lambda index: 0,
    "current_device": lambda: 0,
    "current_stream": lambda device=None: Stream(number=_device.current_stream()),
    "device_count": lambda: 1,
    "get_device_capability": lambda device=None: (9, 0),
    "get_device_name": lambda device=None: "a simulated CUDA device",
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "graph": _capturing,
    "is_available": lambda: True,
    "is_bf16_supported": lambda including_emulation=True: True,
    "is_current_stream_capturing": _device.is_capturing,
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "stream": _on_stream,
    "synchronize": lambda device=None: _device.synchronize(),
}
vars(torch.cuda).update(_TORCH_CUDA)
torch.__config__.show = lambda: "simulated CUDA"
torch.UntypedStorage.clone = lambda storage: _copy_of(storage, storage.device)
torch.UntypedStorage.cpu = lambda storage: _copy_of(storage, "cpu")
torch.serialization.register_package(0, lambda storage: None, _restore)
cuda_only_ops.register()
