"""What a conversion decided and what a verification measured."""

import functools
import json
import os
from types import SimpleNamespace
from typing import Any

from mezzo import _onnx
from mezzo._config.policy import Policy
from mezzo._pickles import public_in


@public_in("mezzo.onnx")
class Report:
    """Its attributes are the keys of the JSON report, and so are theirs. It prints as a summary."""

    model: str
    conversion: Any
    verification: Any
    nodes: list[Any]
    tensors: list[Any]
    warnings: list[str]

    def __init__(self, native: _onnx.Report) -> None:
        self._native = native

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Reads the JSON that any release has saved."""
        return cls(_onnx.Report.load(os.fspath(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON or one self-contained HTML page, as the extension says, atomically."""
        self._native.save(os.fspath(path))

    @property
    def passed(self) -> bool:
        """False if a verification exceeded its tolerance."""
        return self._native.passed()

    @property
    def policy(self) -> Policy | None:
        """Of a conversion: the policy that gives the same model again, with no data."""
        native = self._native.policy()
        return None if native is None else Policy._wrapping(native)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self._native.summary().rstrip()

    __repr__ = __str__

    def __getattr__(self, name: str) -> object:
        if name not in Report.__annotations__:
            raise AttributeError(f"a Report has no attribute {name!r}")
        return getattr(self._fields, name, None)

    @functools.cached_property
    def _fields(self) -> object:
        return json.loads(self._native.json(), object_hook=_decode)


@public_in("mezzo.onnx")
class ToleranceError(RuntimeError):
    """The search found no plan within the tolerance. `report` is that of the closest one."""

    def __init__(self, message: str, report: _onnx.Report | None = None) -> None:
        super().__init__(message)
        self.report = None if report is None else Report(report)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (str(self),)


def _decode(fields: dict[str, Any]) -> object:
    """JSON has no infinity, and no text but UTF-8."""
    if fields.keys() == {"hex"}:
        return bytes.fromhex(fields["hex"]).decode(errors="replace")
    for key in ("error", "tolerance"):
        if isinstance(fields.get(key), str):
            fields[key] = float(fields[key])
    return SimpleNamespace(**fields)
