"""The options of the drop-in, and how they reach other processes. It does not import torch."""

import dataclasses
import json
import os
from pathlib import Path

from mezzo._config.dtypes import DtypeLike, parse_16_bit_dtype
from mezzo._config.policy import PolicyLike, as_policy

_VARIABLE = "MEZZO_AMP"
_ON_PATH = str(Path(__file__).with_name("_on_path"))


@dataclasses.dataclass(frozen=True)
class Options:
    policy: str = ""  # As TOML, since a script may change its folder, or the file.
    dtype: str | None = None
    report: str | None = None

    @classmethod
    def inherited(cls) -> "Options":
        return cls(**json.loads(os.environ.get(_VARIABLE, "{}")))

    def changed(
        self, policy: PolicyLike, dtype: "DtypeLike | None", report: str | os.PathLike[str] | None
    ) -> "Options":
        return Options(
            self.policy if policy is None else as_policy(policy)._native.toml,
            self.dtype if dtype is None else parse_16_bit_dtype(dtype).name,
            self.report if report is None else _writable(Path(report).absolute()),
        )

    def hand_down(self) -> None:
        """Each Python that starts from now on finds `_on_path/sitecustomize.py`."""
        os.environ[_VARIABLE] = json.dumps(dataclasses.asdict(self))
        paths = os.environ.get("PYTHONPATH", "")
        if _ON_PATH not in paths.split(os.pathsep):
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_ON_PATH, paths]))


def _writable(report: Path) -> str:
    """Hours may pass before the report is due."""
    if report.is_dir() or report.suffix.lower() not in {".html", ".htm"}:
        raise ValueError(f"the report is a file such as report.html, but got {str(report)!r}")
    if not os.access(report.parent, os.W_OK | os.X_OK):
        raise ValueError(
            f"the report's folder {str(report.parent)!r} is missing or cannot be written to; "
            f"make it, or choose another"
        )
    policy = report.with_suffix(".toml")
    if policy.exists() and not report.exists():
        raise ValueError(
            f"the report's policy would replace {str(policy)!r}; choose another name for the report"
        )
    return str(report)
