"""Brings the bf16 provider into the `onnxruntime` package."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mezzo import _onnx

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

_MARK = "mezzo.has_provider"
_lock = threading.Lock()
_folder_lock = threading.Lock()


def runtime() -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise ImportError("running a model needs ONNX Runtime: pip install onnxruntime") from error
    return onnxruntime


def add_to(options: "SessionOptions") -> None:
    """Once only, since the runtime refuses a second and options cannot be copied."""
    with _lock:
        if is_in(options):
            return
        _add(options)
        disabled = (_entry(options, _onnx.DISABLED_OPTIMIZERS_KEY), _onnx.UNSAFE_OPTIMIZER)
        options.add_session_config_entry(
            _onnx.DISABLED_OPTIMIZERS_KEY, ";".join(filter(None, disabled))
        )
        options.add_session_config_entry(_MARK, "1")


def is_in(options: "SessionOptions") -> bool:
    return bool(_entry(options, _MARK))


def weights_folder(options: "SessionOptions") -> str:
    """Where the options say that a model's external data is, or else an empty string."""
    if not _entry(options, _onnx.WEIGHTS_FOLDER_KEY):
        return ""
    with _folder_lock:
        return _entry(options, _onnx.WEIGHTS_FOLDER_KEY)


@contextlib.contextmanager
def weights_moved(options: "SessionOptions", folder: str) -> Iterator[None]:
    """If the options name a folder of external data, they name this one meanwhile."""
    if not (original := weights_folder(options)):
        yield
        return
    with _folder_lock:
        options.add_session_config_entry(_onnx.WEIGHTS_FOLDER_KEY, folder)
        try:
            yield
        finally:
            options.add_session_config_entry(_onnx.WEIGHTS_FOLDER_KEY, original)


def _entry(options: "SessionOptions", key: str) -> str:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""


def _add(options: "SessionOptions") -> None:
    if not _devices(_onnx.PROVIDER_NAME):
        library = str(_onnx.provider_library())
        runtime().register_execution_provider_library(_onnx.PROVIDER_NAME, library)
    # Unless it is asked for the CPU provider, the runtime warns that it uses that too.
    rest = [] if options.has_providers() else ["CPUExecutionProvider"]
    for name in [_onnx.PROVIDER_NAME, *rest]:
        options.add_provider_for_devices(_devices(name), {})


def _devices(name: str) -> list[Any]:
    return [device for device in runtime().get_ep_devices() if device.ep_name == name][:1]
