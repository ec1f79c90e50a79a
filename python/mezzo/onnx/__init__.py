"""Converts ONNX models to 16 bits and back, measures what that does to them, and runs them.

Every function takes a model as an `onnx.ModelProto` or as a path. Pass a path if the model has
external data or is larger than 2 GB. A `ModelProto` that you pass is never changed.

Sample inputs are given as `data`. That is a feed (a dict from input names to arrays, as ONNX
Runtime takes it), a list of feeds, or a path: of an .npz file, a folder of those, a
`test_data_set_*` folder, or a folder of those.

A bad model, option or feed raises ValueError, and a file that cannot be read or written raises
OSError. In both cases nothing has been written.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, overload

from mezzo import _onnx
from mezzo._config.dtypes import DtypeLike
from mezzo._config.policy import PolicyLike
from mezzo.onnx import _provider, _sessions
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
from mezzo.onnx._metrics import MetricLike
from mezzo.onnx._record import Recorder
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
    "plugin",
    "record",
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
    metric: MetricLike = None,
    provider: str | None = None,
    time_limit: float | None = None,
) -> "ModelProto":
    """Converts a model to compute in fp16 or bf16 wherever that is safe, and in fp32 elsewhere.

    Args:
        model: The model, as a `ModelProto` or a path.
        dtype: The 16-bit type, "fp16" or "bf16".
        policy: A `mezzo.Policy` or the path of a policy file, which says which ops run in which
            type. The default is the built-in policy.
        target: The runtime to convert for: "cpu", "webgpu", "cuda", "tensorrt", or "plugin" for
            mezzo's provider without `session`. The default, "generic", uses every 16-bit kernel
            that ONNX's schemas allow, and trusts their sums.
        keep_io_types: True keeps the types of the inputs and outputs, and False gives them 16
            bits. With a glob or a list of globs, only those whose names match keep their types.
        data: Sample inputs, in one of the forms that this module's docstring lists. Tensors that
            come near overflowing on them stay in fp32, and the result's error is measured.
        tolerance: The largest relative error to accept on `data`, which it requires. If the error
            is larger, a search moves more nodes to fp32.
        metric: How to measure the error, as for `verify`.
        provider: A real provider to measure the error in, as for `verify`.
        time_limit: The seconds after which the search ends, with the best plan so far.

    Returns:
        The converted model, as a new `ModelProto`.

    Raises:
        ToleranceError: The search could not meet `tolerance` with any node in 16 bits. The error's
            `report` describes the closest attempt.

    Example:
        converted = mezzo.onnx.convert("model.onnx", "fp16", data="feeds/", tolerance=1e-2)
        onnx.save(converted, "model-fp16.onnx")
    """
    options = convert_options(dtype, policy, target, keep_io_types, tolerance, time_limit)
    with running(options, data, metric, provider) as feeds:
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
    metric: MetricLike = None,
    provider: str | None = None,
    time_limit: float | None = None,
) -> Report:
    """Converts a model as `convert` does, and writes the result to a file.

    The weights are streamed from file to file, so this also suits models that do not fit in memory.

    Args:
        model: The model, as a `ModelProto` or a path.
        output: The file to write, which may be the input. It is replaced only once the new file is
            complete. If the input has external data, or the result would be larger than 2 GB, the
            weights go to a ".data" file beside it.
        dtype, policy, target, keep_io_types, data, tolerance, metric, provider, time_limit:
            As for `convert`.

    Returns:
        A `Report` with each node's type and the reason for it. Printing it shows a summary.

    Raises:
        ToleranceError: As for `convert`. No model has been written.

    Example:
        report = mezzo.onnx.convert_file("model.onnx", "model-bf16.onnx", "bf16")
        report.save("report.html")
    """
    options = convert_options(dtype, policy, target, keep_io_types, tolerance, time_limit)
    with running(options, data, metric, provider) as feeds:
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
    metric: MetricLike = None,
    provider: str | None = None,
    time_limit: float | None = None,
) -> Report:
    """Shows which type `convert` would give each node, and why, without writing a model.

    Args:
        model, dtype, policy, target, keep_io_types, data, tolerance, metric, provider, time_limit:
            As for `convert`.

    Returns:
        The `Report` that `convert_file` would return. Warnings are not issued, but only listed in
        its `warnings`.

    Raises:
        ToleranceError: As for `convert`.

    Example:
        for node in mezzo.onnx.plan("model.onnx", "fp16").nodes:
            print(node.name, node.dtype, "because", node.reason)
    """
    options = convert_options(dtype, policy, target, keep_io_types, tolerance, time_limit)
    with running(options, data, metric, provider) as feeds:
        return Report(_onnx.convert_to_file(model_source(model), None, options, feeds))


def verify(
    original: ModelLike,
    converted: ModelLike,
    *,
    data: Data = None,
    tolerance: float = 1e-2,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    values: Mapping[str, float] | None = None,
    target: str | None = None,
    metric: MetricLike = None,
    provider: str | None = None,
) -> Report:
    """Measures how far a 16-bit model's results are from those of its fp32 original.

    16-bit arithmetic is emulated on the CPU: each op runs in fp32 or with the target's own sums,
    and each 16-bit tensor is then rounded to its type. By default an output's error is its relative
    L2 distance from the original's result, unless a channel is ruined or ids have changed. The
    worst sample counts.

    Args:
        original: The fp32 model, as a `ModelProto` or a path.
        converted: The 16-bit model, from mezzo or from any other converter.
        data: Sample inputs, in one of the forms that this module's docstring lists. Without it the
            inputs are synthetic, and may miss overflows that real ones would cause.
        tolerance: The largest error that passes.
        shapes: For synthetic inputs only: the shape of an input, or the size of a named dimension,
            as in `{"input_ids": (1, 128)}` or `{"sequence": 128}`.
        values: For synthetic inputs only: a number to fill an input with, as in `{"use_cache": 1}`.
        target: The target to emulate. The default is the one that the model was converted for.
        metric: "l2", "channel", "cosine", "top1", "kl" or "spectral", with its own tolerance if
            written as "kl:1e-3". Or a dict from outputs to those, or a list of them. Or a function
            `f(expected, actual)`, which takes two dicts of arrays and returns the error.
        provider: A provider of ONNX Runtime that runs the converted model in place of the
            emulation: "webgpu", "cuda", "mezzo" or any other that the runtime has.

    Returns:
        A `Report`. Its `passed` is False if the worst error is above `tolerance`, which raises no
        exception. Its `verification` has each output's error and the first node that overflows.

    Example:
        report = mezzo.onnx.verify("model.onnx", "model-fp16.onnx", data="feeds/")
        assert report.passed, report
    """
    options = verify_options(tolerance, shapes, values, target)
    with running(options, data, metric, provider) as feeds:
        return Report(_onnx.verify(model_source(original), model_source(converted), options, feeds))


@overload
def restore(model: ModelLike) -> "ModelProto": ...
@overload
def restore(model: ModelLike, output: PathLike) -> None: ...
def restore(model: ModelLike, output: PathLike | None = None) -> "ModelProto | None":
    """Turns an fp16, bf16 or mixed model into plain fp32, including its inputs and outputs.

    The casts between those types are dropped. The weights keep their rounded values.

    Args:
        model: The model, as a `ModelProto` or a path.
        output: A file to write the result to, as for `convert_file`.

    Returns:
        The fp32 model as a new `ModelProto`, or None if it was written to `output`.

    Example:
        mezzo.onnx.restore("model-fp16.onnx", "model-fp32.onnx")
    """
    path = None if output is None else path_of(output, "the output")
    restored, report = _onnx.restore(model_source(model), path)
    _warn(report)
    return _parse(restored) if output is None else None


def session(
    model_or_path: ModelLike, options: "SessionOptions | None" = None
) -> "InferenceSession":
    """Opens an ONNX Runtime session that computes in bf16 on the CPU.

    mezzo's execution provider runs the bf16 nodes. Those that neither it nor ONNX Runtime's CPU
    provider can run are first turned back into fp32, in a temporary copy of the model. A model
    without bf16 tensors loads as it would without mezzo.

    Args:
        model_or_path: The model, as a `ModelProto` or a path.
        options: The session's `onnxruntime.SessionOptions`. The provider is added to this very
            object, because options cannot be copied.

    Returns:
        An ordinary `onnxruntime.InferenceSession`. If the model has bf16 inputs or outputs, it is
        of a subclass whose `run` takes and returns those as arrays of `ml_dtypes.bfloat16`.

    Raises:
        ImportError: The onnxruntime package is not installed.
        ValueError: The model is not valid, or it has bf16 and ONNX Runtime is older than 1.24.

    Example:
        session = mezzo.onnx.session("model-bf16.onnx")
        outputs = session.run(None, {"x": np.ones((1, 16), np.float32)})
    """
    runtime = _provider.runtime()
    options = runtime.SessionOptions() if options is None else options
    if not isinstance(options, runtime.SessionOptions):
        raise TypeError(f"options are onnxruntime.SessionOptions, but got {type(options).__name__}")
    return _sessions.open_session(model_source(model_or_path), options)


def plugin() -> AbstractContextManager[None]:
    """Makes other libraries open their bf16 models as `session` does, within a `with` block.

    It applies to each `onnxruntime.InferenceSession` that this thread creates in the block, and the
    sessions keep the provider afterwards. Those for a model without bf16 tensors, or for a provider
    such as CUDA's, are left as they are. A warning says if that leaves none.

    Raises:
        ImportError: The onnxruntime package is not installed.

    Example:
        with mezzo.onnx.plugin():
            model = SentenceTransformer("minilm-bf16", backend="onnx")
    """
    return _sessions.intercepting()


def record(session: "InferenceSession", folder: PathLike) -> "InferenceSession":
    """Wraps a session so that it also saves each feed, as samples for `data`.

    Args:
        session: An `onnxruntime.InferenceSession`, which is not changed.
        folder: Is created if need be, and gets one more .npz file for each run.

    Returns:
        An object to use in place of the session.

    Example:
        pipeline.session = mezzo.onnx.record(pipeline.session, "feeds/")
    """
    if not callable(getattr(session, "run", None)):
        raise TypeError(f"session is an InferenceSession, but got {type(session).__name__}")
    return Recorder(session, Path(path_of(folder, "the folder")))


def _warn(report: _onnx.Report) -> None:
    for warning in report.warnings():
        warnings.warn(warning, stacklevel=3)


def _parse(serialized: bytes) -> "ModelProto":
    from onnx import ModelProto  # Work on files needs no onnx package.

    return ModelProto.FromString(serialized)
