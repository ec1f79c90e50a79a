"""`export`: a model as an ONNX file, with or without its casts.

1. Trace the plain fp32 model (`model.py`), noting how training would have run each op
   (`recorder.py`).
2. Mark the ONNX nodes for which that is not what the built-in policy gives (`marks.py`).
3. Hand the file to the converter, which places the casts and writes the result atomically.
"""

import contextlib
import errno
import importlib
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from mezzo._casting.roots import inner_module
from mezzo._compat import patching, table
from mezzo._core import Dtype
from mezzo._export.model import run_as_plain_fp32
from mezzo._export.recorder import Recorder
from mezzo._modules.state import models_among
from mezzo._pickles import public_in
from mezzo._train.temporary import widened

if TYPE_CHECKING:
    import onnx_ir as ir

_NARROW_IN_ONNX = [dtype.onnx_type for dtype in Dtype.__members__.values() if dtype.bytes == 2]
# Below it the exporter's result goes through a version converter that drops the nodes' metadata.
_FIRST_NATIVE_OPSET = 18
# About steps that the caller never asked for, or about nothing.
_NEEDLESS_WARNINGS = (
    r"rule \d+ .* decides no node",
    r"unknown op .* wherever it had 16 bits",
    r"its \w+ tensors stay so",
    r"The tensor attributes? \S*_flat_weights",
    r"None of the inputs have requires_grad",
    r"# The axis name: (\S+) will not be used, .* another axis: \1\.",
)
_LEGACY_OPTIONS = (
    "training",
    "operator_export_type",
    "custom_opsets",
    "export_modules_as_functions",
)


@public_in("mezzo")
def export(
    model: nn.Module, args: Any, path: str | os.PathLike[str], *, casts: bool = True, **kwargs: Any
) -> None:
    """Writes `model` in eval mode as an ONNX file, and leaves it and its optimizer as they were.

    Args:
        model: A model at any level, a part of one, or a module that wraps one.
        args: Example inputs: a tuple, one tensor, or a mapping of keyword inputs.
        path: Is replaced only by a complete file. Large weights go to `path + ".data"`.
        casts: True follows the training policy. False is plain fp32 from the exact masters.
        kwargs: For `torch.onnx.export`, such as `dynamic_shapes`, `input_names` and `kwargs`.

    Example:
        mezzo.export(model, (batch,), "model.onnx", dynamic_shapes=({0: "rows"},))
    """
    model = _checked_model(model, casts)
    output = _checked_path(path)
    _check_options(kwargs)
    _require_packages()
    patching.require(table.EXPORT)
    saving = {
        "keep_initializers_as_inputs": kwargs.pop("keep_initializers_as_inputs", False),
        "external_data": kwargs.pop("external_data", False),
    }
    # Beside the result, since the system's folder may be too small for a large model.
    with tempfile.TemporaryDirectory(prefix=".mezzo-", dir=output.parent) as folder, _quiet(kwargs):
        draft = Path(folder, output.name)
        recorder = Recorder(model, casts=casts)

        def write_draft(copies: dict[int, torch.Tensor]) -> None:
            recorder.copies = copies
            _trace(model, args, recorder, kwargs).save(draft, **saving)

        run_as_plain_fp32(model, write_draft)
        _finish(draft, output, recorder)


def _trace(model: nn.Module, args: Any, recorder: Recorder, options: dict[str, Any]) -> Any:
    """The `ONNXProgram` of the fp32 model, with marks on its nodes."""
    from mezzo._export import marks

    options = {"verbose": False, **options, "kwargs": widened(options.get("kwargs"))}
    if isinstance(args, Mapping):
        args, options["kwargs"] = (), widened(dict(args)) | (options["kwargs"] or {})
    args = widened(tuple(args) if isinstance(args, tuple | list) else (args,))
    opset = options.get("opset_version")
    old_opset = opset if opset is not None and opset < _FIRST_NATIVE_OPSET else None
    if old_opset:
        options["opset_version"] = _FIRST_NATIVE_OPSET
    # The optimizer fuses nodes, so each has to know its origin before that.
    optimize = options.pop("optimize", True)
    # torch swaps these ops' kernels to keep the length dynamic, but would find the last export's.
    for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        op._dispatch_cache.clear()
    with recorder.installed():
        program: Any = torch.onnx.export(model, args, None, optimize=False, **options)
    marks.note_origins(program.model)
    _keep_output_names(program.model, len(options.get("output_names") or ()))
    if optimize:
        program.optimize()
    marks.mark_nodes(program.model, recorder.calls, recorder.dtype)
    if old_opset:
        _lower_opset(program.model, old_opset)
    return program


def _keep_output_names(model: "ir.Model", named: int) -> None:
    """An output that is cast to 16 bits has the same name as without casts."""
    for output in model.graph.outputs[named:]:
        cast = output.producer()
        if cast is None or cast.op_type != "Cast" or output.dtype not in _NARROW_IN_ONNX:
            continue
        source = cast.inputs[0]
        if source is not None and source.producer() is not None and not source.is_graph_output():
            source.name, output.name = output.name, source.name


def _lower_opset(model: "ir.Model", opset: int) -> None:
    from onnxscript import version_converter

    for node in model.graph.all_nodes():
        # ONNX's converter leaves this default on reductions whose older schema lacks it.
        if node.attributes.get_int("noop_with_empty_axes") == 0:
            del node.attributes["noop_with_empty_axes"]
    version_converter.convert_version(model, opset, fallback=True)
    if (kept := model.opset_imports[""]) != opset:
        cause = f"the model has an op that ONNX cannot take back to opset {opset}"
        warnings.warn(f"{cause}, so the file has opset {kept}", stacklevel=4)


def _finish(draft: Path, output: Path, recorder: Recorder) -> None:
    from mezzo import onnx
    from mezzo._export import marks

    if recorder.dtype == Dtype.fp32:
        onnx.restore(draft, output)
    else:
        policy = marks.policy_for_marks(recorder.policy)
        onnx.convert_file(draft, output, recorder.dtype.name, policy=policy)


@contextlib.contextmanager
def _quiet(options: dict[str, Any]) -> Iterator[None]:
    """Holds back what the tools say about themselves, but not what they say about the model."""
    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        for pattern in _NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        if options.get("opset_version") is None:
            warnings.filterwarnings("ignore", "the opset is raised")
        if not options.get("verbose"):
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.simplefilter("ignore", FutureWarning)
            logger = logging.getLogger("torch.onnx._internal.exporter._registration")
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _checked_model(model: nn.Module, casts: bool) -> nn.Module:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"export takes an eager torch.nn.Module, but got {type(model).__name__}")
    if not isinstance(casts, bool):
        raise TypeError(f"casts must be True or False, but got {casts!r}; the type is the model's")
    if casts and not models_among(model.modules()):
        raise ValueError(
            "casts=True follows the training policy, but this model was never initialized; "
            "call mezzo.initialize(model) first, or pass casts=False"
        )
    for name, weight in model.named_parameters():
        if nn.parameter.is_lazy(weight) or weight.is_meta:
            raise ValueError(
                f'the weight "{name}" has no values yet; load a checkpoint, or for a lazy module '
                f"run one forward pass, before the export"
            )
    return inner_module(model)


def _checked_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"export writes to a path, but got {type(path).__name__}; "
            f'call it as export(model, (x, y), "model.onnx")'
        )
    if not os.fspath(path):
        raise ValueError('the path is empty; name a file, such as "model.onnx"')
    output = Path(path)
    if output.is_dir() or os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(errno.EISDIR, "the path is a folder; name a file in it", str(path))
    if not output.parent.is_dir():
        cause = "the file's folder does not exist; create it first"
        raise FileNotFoundError(errno.ENOENT, cause, str(output.parent))
    return output


def _check_options(options: dict[str, Any]) -> None:
    if not options.get("dynamo", True):
        raise ValueError("export needs the torch.export-based exporter; leave out dynamo=False")
    if not options.get("export_params", True):
        raise ValueError("a file without its weights is not valid; leave out export_params=False")
    for name in _LEGACY_OPTIONS:
        if name in options:
            raise ValueError(f"only torch's TorchScript-based exporter reads {name}; leave it out")


def _require_packages() -> None:
    for name, cure in (
        ("onnxscript", "pip install onnxscript"),
        ("mezzo._onnx", "rebuild mezzo where libonnx is installed"),
    ):
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise ImportError(f"mezzo.export needs {name}: {cure}") from error
