"""Converts ONNX models to 16 bits and back, measures what that does to them, and runs them.

A model is an `onnx.ModelProto` or a path. Give a path for one with external data or past 2 GB.
`data` is a list of feeds as ONNX Runtime takes them, or the path of an .npz, a folder of those, or
a folder of `test_data_set_*` folders. Bad input raises ValueError or OSError, and writes nothing.
"""

import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, overload

from mezzo import _onnx
from mezzo._config.dtypes import DtypeLike
from mezzo._config.policy import PolicyLike
from mezzo.onnx import _provider as _onnx_provider
from mezzo.onnx._arguments import (
    Data,
    ModelLike,
    PathLike,
    convert_options,
    model_source,
    path_of,
    running,
    verify_options,
)
from mezzo.onnx._report import Report, ToleranceError

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnxruntime import InferenceSession, SessionOptions

__all__ = [
    "Report",
    "ToleranceError",
    "convert",
    "convert_file",
    "plan",
    "restore",
    "session",
    "verify",
]


def convert(
    model: ModelLike,
    dtype: DtypeLike = "fp16",
    *,
    policy: PolicyLike = None,
    target: str = "generic",
    keep_io_types: bool | str | Iterable[str] = True,
    data: Data = None,
    tolerance: float | None = None,
) -> "ModelProto":
    """Returns a new model that computes in `dtype` wherever that is safe.

    `target` is "generic", for whatever the ONNX schemas allow, or "cpu", for what ONNX Runtime's
    CPU provider loads. `keep_io_types` may be globs of the inputs and outputs that stay fp32. With
    `data`, tensors that are seen to overflow stay fp32. With a `tolerance` too, a search finds a
    plan that meets it, or raises `ToleranceError`.
    """
    options = convert_options(dtype, policy, target, keep_io_types, tolerance)
    with running(options, data) as feeds:
        converted, report = _onnx.convert(model_source(model), options, feeds)
    _warn(report)
    return _parse(converted)


def convert_file(
    model: ModelLike,
    output: PathLike,
    dtype: DtypeLike = "fp16",
    *,
    policy: PolicyLike = None,
    target: str = "generic",
    keep_io_types: bool | str | Iterable[str] = True,
    data: Data = None,
    tolerance: float | None = None,
) -> Report:
    """As `convert`, but writes the result, atomically and in bounded memory."""
    options = convert_options(dtype, policy, target, keep_io_types, tolerance)
    with running(options, data) as feeds:
        report = _onnx.convert_to_file(
            model_source(model), path_of(output, "the output"), options, feeds
        )
    _warn(report)
    return Report(report)


def plan(
    model: ModelLike,
    dtype: DtypeLike = "fp16",
    *,
    policy: PolicyLike = None,
    target: str = "generic",
    keep_io_types: bool | str | Iterable[str] = True,
    data: Data = None,
    tolerance: float | None = None,
) -> Report:
    """What `convert` would do: a type and a reason for each node. It holds the warnings too."""
    options = convert_options(dtype, policy, target, keep_io_types, tolerance)
    with running(options, data) as feeds:
        return Report(_onnx.convert_to_file(model_source(model), None, options, feeds))


def verify(
    original: ModelLike,
    converted: ModelLike,
    *,
    data: Data = None,
    tolerance: float = 1e-2,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    values: Mapping[str, float] | None = None,
) -> Report:
    """Runs both models in emulated 16-bit arithmetic and compares them; see `Report.passed`.

    Without `data` the inputs are synthetic. Then `shapes` sets an input's shape or a named
    dimension's size, and `values` fills an input.
    """
    options = verify_options(tolerance, shapes, values)
    with running(options, data) as feeds:
        return Report(_onnx.verify(model_source(original), model_source(converted), options, feeds))


@overload
def restore(model: ModelLike) -> "ModelProto": ...
@overload
def restore(model: ModelLike, output: PathLike) -> None: ...
def restore(model: ModelLike, output: PathLike | None = None) -> "ModelProto | None":
    """Returns the model in plain fp32 with no precision casts, or writes that to `output`."""
    path = None if output is None else path_of(output, "the output")
    restored, report = _onnx.restore(model_source(model), path)
    _warn(report)
    return _parse(restored) if output is None else None


def session(
    model_or_path: ModelLike, options: "SessionOptions | None" = None
) -> "InferenceSession":
    """An ONNX Runtime session on the CPU, in which mezzo's provider runs the bf16 nodes.

    Those that it lacks are restored to fp32. The provider is added to `options`.
    """
    runtime = _onnx_provider.runtime()
    options = runtime.SessionOptions() if options is None else options
    if not isinstance(options, runtime.SessionOptions):
        raise TypeError(f"options are onnxruntime.SessionOptions, but got {type(options).__name__}")
    source = model_source(model_or_path)
    with tempfile.TemporaryDirectory(prefix="mezzo-") as folder:
        staged, report = _onnx.stage(source, folder, runtime.__version__)
        _warn(report)
        if staged is not None:
            _onnx_provider.add_to(options)
        # Falling back would load the model without the provider, and hide the real error.
        return runtime.InferenceSession(staged or source, options, enable_fallback=False)


def _warn(report: _onnx.Report) -> None:
    for warning in report.warnings():
        warnings.warn(warning, stacklevel=3)


def _parse(serialized: bytes) -> "ModelProto":
    from onnx import ModelProto  # Work on files needs no onnx package.

    return ModelProto.FromString(serialized)
