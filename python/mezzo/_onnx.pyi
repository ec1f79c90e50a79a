from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias, overload

from mezzo._core import Dtype, Policy

class Array:
    type: int
    shape: list[int]
    data: bytes
    strings: list[bytes]
    def __init__(
        self, type: int, shape: Sequence[int], data: bytes, strings: list[bytes], /
    ) -> None: ...

_Outputs: TypeAlias = dict[str, list[Array]]

class Metric:
    @overload
    def __init__(self, text: str, /) -> None: ...
    @overload
    def __init__(
        self, name: str, outputs: str, function: Callable[[_Outputs, _Outputs], float], /
    ) -> None: ...

class _Options:
    data: str
    onnxruntime: str
    metrics: list[Metric]
    provider: str
    def set_target(self, name: str, /) -> None: ...
    def on_progress(self, listener: Callable[[int, int, float | None], None], /) -> None: ...

class ConvertOptions(_Options):
    dtype: Dtype
    policy: Policy
    time_limit: float | None
    low_io: list[str]
    keep_io: list[str]
    tolerance: float | None

class VerifyOptions(_Options):
    shapes: dict[str, list[int]]
    values: dict[str, float]
    tolerance: float

class Report:
    @staticmethod
    def load(path: str, /) -> Report: ...
    def save(self, path: str, /) -> None: ...
    def passed(self) -> bool: ...
    def summary(self) -> str: ...
    def policy(self) -> Policy | None: ...
    def json(self) -> str: ...
    def warnings(self) -> list[str]: ...

_Source: TypeAlias = bytes | str
_Feeds: TypeAlias = list[dict[str, list[Array]]] | None

def convert(model: _Source, options: ConvertOptions, feeds: _Feeds, /) -> tuple[bytes, Report]: ...
def convert_to_file(
    model: _Source, output: str | None, options: ConvertOptions, feeds: _Feeds, /
) -> Report: ...
def verify(
    original: _Source, converted: _Source, options: VerifyOptions, feeds: _Feeds, /
) -> Report: ...
def restore(model: _Source, output: str | None, /) -> tuple[bytes, Report]: ...
def write_file(path: Path, contents: bytes, /) -> None: ...

PROVIDER_NAME: str
DISABLED_OPTIMIZERS_KEY: str
UNSAFE_OPTIMIZER: str
WEIGHTS_FOLDER_KEY: str

def provider_library() -> Path: ...
def blame_options(error: str, /) -> None: ...
def stage(
    model: _Source, weights_folder: str, folder: str, runtime_version: str, /
) -> tuple[Path | None, Report]: ...
