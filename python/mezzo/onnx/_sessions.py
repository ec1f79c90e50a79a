"""Opens sessions with the provider: mezzo's own, and those that other libraries create."""

import contextlib
import contextvars
import os
import tempfile
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from mezzo import _onnx
from mezzo.onnx import _bf16_ports, _provider

# Azure's provider runs no standard op. It is the first that PyPI's runtime lists, so libraries that
# ask for the best provider name it.
_ON_THE_CPU = {"CPUExecutionProvider", "AzureExecutionProvider"}

# Exists within a block of `intercepting`, and is set once a session has got the provider there.
_served = contextvars.ContextVar[threading.Event | None]("served", default=None)


def open_session(source: str | bytes, options: Any) -> Any:
    session_type = _provider.runtime().InferenceSession
    session = session_type.__new__(session_type)
    if not _load_with_provider(session, source, options):
        _patch.stock()(session, source, options, enable_fallback=False)
    return session


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    served = threading.Event()
    with _patch.applied():
        token = _served.set(served)
        try:
            yield
        finally:
            _served.reset(token)
    if not served.is_set():
        warnings.warn(
            "no model with bf16 was opened for the CPU in this block, so mezzo's provider runs "
            "nothing; convert the model first, with `mezzo convert FOLDER -o OUTPUT --dtype bf16`",
            stacklevel=3,
        )


class _Patch:
    """Libraries import the class by name, so it is its `__init__` that has to be replaced."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._stock: Any = None

    def stock(self) -> Any:
        with self._lock:
            return self._stock if self._users else _provider.runtime().InferenceSession.__init__

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        session_type = _provider.runtime().InferenceSession
        with self._lock:
            if not self._users:
                self._stock, session_type.__init__ = session_type.__init__, _intercepted_init
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    session_type.__init__ = self._stock


_patch = _Patch()


def _intercepted_init(
    session: Any,
    path_or_bytes: Any,
    sess_options: Any = None,
    providers: Any = None,
    provider_options: Any = None,
    **keywords: Any,
) -> None:
    names = {each[0] if isinstance(each, tuple) else each for each in providers or ()}
    source = os.fspath(path_or_bytes) if isinstance(path_or_bytes, os.PathLike) else path_or_bytes
    if _served.get() and names <= _ON_THE_CPU and isinstance(source, str | bytes):
        options = sess_options or _provider.runtime().SessionOptions()
        if _load_with_provider(session, source, options, **keywords):
            return
        if _provider.is_in(options):  # They served a bf16 model, and the runtime warns of both.
            providers = provider_options = None
    _patch.stock()(session, path_or_bytes, sess_options, providers, provider_options, **keywords)


def _load_with_provider(session: Any, source: str | bytes, options: Any, **keywords: Any) -> bool:
    """Initializes the session, unless the model has no bf16."""
    keywords["enable_fallback"] = False  # That would load the model without the provider.
    if disabled := keywords.get("disabled_optimizers"):  # They replace those of the options.
        keywords["disabled_optimizers"] = {*disabled, _onnx.UNSAFE_OPTIMIZER}
    with tempfile.TemporaryDirectory(prefix="mezzo-") as folder:
        staged, report = _onnx.stage(
            source, _provider.weights_folder(options), folder, _provider.runtime().__version__
        )
        if staged is None:
            return False
        for warning in report.warnings():
            warnings.warn(warning, stacklevel=4)
        _provider.add_to(options)
        try:
            with _provider.weights_moved(options, folder):
                _patch.stock()(session, staged, options, **keywords)
        except Exception as error:
            _onnx.blame_options(str(error))
            raise
    # Libraries save a model by copying this file.
    session._model_path = source if isinstance(source, str) else None
    _bf16_ports.equip(session)
    if served := _served.get():
        served.set()
    return True
