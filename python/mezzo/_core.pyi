import enum
from collections.abc import Mapping, Sequence

class Dtype(enum.Enum):
    fp32 = 0
    fp16 = 1
    bf16 = 2
    @property
    def bytes(self) -> int: ...
    @property
    def has_narrow_range(self) -> bool: ...
    @property
    def onnx_type(self) -> int: ...

class Ruling:
    op_class: str
    output: str | None
    reason: str
    unknown: bool
    fixed: bool
    stated: bool
    onnx_only: bool

class Policy:
    def __init__(self, toml: str) -> None: ...
    @staticmethod
    def load(path: str) -> Policy: ...
    def save(self, path: str) -> None: ...
    def explain(self, op: str, dtype: Dtype, scope: str) -> str: ...
    def decide(
        self,
        op: str,
        dtype: Dtype,
        scope: str,
        arguments: Mapping[str, float | str | Sequence[float]],
    ) -> Ruling: ...
    def weight_type(
        self, dtype: Dtype, classes: list[str], path: str, dimensions: int
    ) -> Dtype: ...
    @property
    def toml(self) -> str: ...
    @property
    def on_unknown(self) -> str: ...
    @property
    def has_scopes(self) -> bool: ...

class LossScale:
    init_scale: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    min_scale: float
    max_scale: float
    patience: int
    def validate(self) -> None: ...

class Tone(enum.Enum):
    good = 1
    caution = 2
    bad = 3

class ErrorSource:
    def __init__(self, module: str, op: str, phase: str, share: float) -> None: ...

class TensorHistogram:
    def __init__(
        self,
        module: str,
        what: str,
        dtype: Dtype,
        largest: float,
        lowest_exponent: int,
        counts: Sequence[int],
    ) -> None: ...

class DiagnosisPage:
    def __init__(
        self,
        model: str,
        setting: str,
        format: Dtype,
        tone: Tone,
        verdict: str,
        notes: Sequence[str],
        findings: Sequence[tuple[str, str, str, str, str]],
        policy: str,
        sources: Sequence[ErrorSource],
        values: Sequence[TensorHistogram],
        gradients: Sequence[TensorHistogram],
    ) -> None: ...
    def save(self, path: str) -> None: ...

def parse_dtype(name: str, argument: str) -> Dtype: ...
def require_16_bits(dtype: Dtype) -> None: ...
def is_constant(classes: list[str], path: str, shape: Sequence[int]) -> bool: ...
def known_ops() -> dict[str, str]: ...
