"""Turns the arguments of `mezzo.onnx` into the extension's."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from mezzo import _onnx
from mezzo._config.dtypes import DtypeLike, parse_16_bit_dtype
from mezzo._config.policy import PolicyLike, as_policy
from mezzo.onnx._metrics import MetricLike, metrics_of

if TYPE_CHECKING:
    from onnx import ModelProto

PathLike: TypeAlias = str | os.PathLike[str]
ModelLike: TypeAlias = "ModelProto | PathLike"
Feed: TypeAlias = Mapping[str, Any]
Data: TypeAlias = Iterable[Feed] | Feed | PathLike | None
Samples: TypeAlias = list[dict[str, list[_onnx.Array]]]


def model_source(model: ModelLike) -> bytes | str:
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    if type(model).__name__ != "ModelProto":
        raise TypeError(f"a model is an onnx.ModelProto or a path, but got {type(model).__name__}")
    from google.protobuf.message import EncodeError

    try:
        return model.SerializeToString()
    except EncodeError as error:
        raise ValueError(
            "the model is too large for protobuf; save it with external data and pass its path"
        ) from error


def convert_options(
    dtype: DtypeLike,
    policy: PolicyLike,
    target: str,
    keep_io_types: bool | str | Iterable[str],
    tolerance: float | None,
    time_limit: float | None,
) -> _onnx.ConvertOptions:
    options = _onnx.ConvertOptions()
    options.dtype = parse_16_bit_dtype(getattr(dtype, "__name__", dtype))  # numpy.float16
    options.policy = as_policy(policy)._native
    options.set_target(str(target))
    options.time_limit = None if time_limit is None else float(time_limit)
    options.tolerance = None if tolerance is None else float(tolerance)
    if keep_io_types is not True:
        options.low_io = ["*"]
        options.keep_io = _globs(keep_io_types)
    return options


def _globs(keep: bool | str | Iterable[str]) -> list[str]:
    if keep is False:
        return []
    globs = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"keep_io_types is a bool or globs of names, but got {keep!r}")
    return list(map(str, globs))


def verify_options(
    tolerance: float,
    shapes: Mapping[str, int | Sequence[int]] | None,
    values: Mapping[str, float] | None,
    target: str | None,
) -> _onnx.VerifyOptions:
    options = _onnx.VerifyOptions()
    if target is not None:
        options.set_target(str(target))
    options.tolerance = float(tolerance)
    options.values = {name: float(value) for name, value in (values or {}).items()}
    try:
        options.shapes = {
            name: list(shape) if isinstance(shape, Iterable) else [shape]
            for name, shape in (shapes or {}).items()
        }
    except TypeError:
        raise TypeError(f'shapes look like {{"x": (1, 128)}}, but got {shapes!r}') from None
    return options


def path_of(path: PathLike, what: str) -> str:
    if not os.fspath(path):
        raise ValueError(f"the path of {what} is empty")
    return os.fspath(path)


@contextlib.contextmanager
def running(
    options: _onnx.ConvertOptions | _onnx.VerifyOptions,
    data: Data,
    metric: MetricLike,
    provider: str | None,
) -> Iterator[Samples | None]:
    """Sets what running a model needs, and yields the samples if they are in memory."""
    shows_bar = sys.stderr is not None and sys.stderr.isatty()
    drawn = False

    # Calling into Python also lets Ctrl-C through.
    def draw(done: int, most: int, error: float | None) -> None:
        nonlocal drawn
        if shows_bar:
            drawn = True
            bar = "#" * (30 * done // most)
            best = "" if error is None else f", best error {error:.2e}"
            print(f"\rmezzo [{bar:<30}] {done} of at most {most}{best}", end="", file=sys.stderr)

    options.on_progress(draw)
    options.metrics = metrics_of(metric)
    options.provider = "" if provider is None else str(provider)
    if library := _runtime_library():
        options.onnxruntime = str(library)  # pybind11 would turn Ctrl-C in a Path into a TypeError.
    samples = None
    if isinstance(data, str | os.PathLike):
        options.data = path_of(data, "the data")
    elif data is not None:
        samples = [_sample(feed) for feed in ([data] if isinstance(data, Mapping) else data)]
        if not samples:
            raise ValueError("data has no samples; give at least one feed, or None")
    try:
        yield samples
    finally:
        if drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _runtime_library() -> Path | None:
    """That of the package which `import onnxruntime` would find."""
    spec = importlib.util.find_spec("onnxruntime")
    if spec is None or spec.origin is None:
        return None
    return next(Path(spec.origin).parent.glob("capi/libonnxruntime.so*"), None)


def _sample(feed: Feed) -> dict[str, list[_onnx.Array]]:
    if not isinstance(feed, Mapping):
        raise TypeError(f"a feed is a dict from names to arrays, but got {type(feed).__name__}")
    return {
        name: [_array(name, part) for part in (value if is_sequence(value) else [value])]
        for name, value in feed.items()
        if value is not None
    }


def is_sequence(value: object) -> bool:
    """As opposed to a tensor that is spelled as nested lists."""
    return isinstance(value, list | tuple) and all(hasattr(part, "ndim") for part in value)


def _array(name: str, value: object) -> _onnx.Array:
    import numpy as np
    from onnx import numpy_helper

    array = np.asarray(value)
    if array.dtype.kind == "S":
        array = array.astype(object)
    try:
        tensor = numpy_helper.from_array(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(f'the feed "{name}" has a type that ONNX lacks: {array.dtype}') from error
    return _onnx.Array(tensor.data_type, array.shape, tensor.raw_data, list(tensor.string_data))
