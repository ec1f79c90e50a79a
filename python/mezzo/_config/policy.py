"""The policy: which ops run in which type."""

import json
import os
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from mezzo import _core
from mezzo._config.dtypes import DtypeLike, parse_dtype

PolicyLike: TypeAlias = "Policy | str | os.PathLike[str] | None"
_Ops: TypeAlias = Iterable[Any]


class Policy:
    """The built-in policy with changes. Immutable.

    Each list takes families (`"matmul"`), qualified names (`"aten::cumsum"`, `"mylib::op"`) and
    `torch.ops` objects. `fp16`, `bf16` and each rule are dicts with the keys of the TOML format.
    """

    __slots__ = ("__weakref__", "_native")
    _native: _core.Policy

    def __init__(
        self,
        low: _Ops = (),
        fp32: _Ops = (),
        mixed: _Ops = (),
        follow: _Ops = (),
        banned: _Ops = (),
        fp16: Mapping[str, _Ops] | None = None,
        bf16: Mapping[str, _Ops] | None = None,
        rules: Iterable[Mapping[str, Any]] = (),
        *,
        unknown: str | None = None,
    ) -> None:
        given: dict[str, object] = {
            "low": low,
            "fp32": fp32,
            "mixed": mixed,
            "follow": follow,
            "banned": banned,
            "fp16": fp16,
            "bf16": bf16,
            "rule": rules,
            "unknown": unknown,
        }
        # Through TOML, so that arguments and files have one reader and the same errors.
        values = {key: _as_toml(value) for key, value in given.items() if value is not None}
        lines = (f"{key} = {value}" for key, value in values.items() if value not in {"[]", "{}"})
        self.__setstate__("\n".join(lines))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        """Reads a policy file. A mistake in it is a ValueError with the line and a suggestion."""
        policy = cls.__new__(cls)
        object.__setattr__(policy, "_native", _core.Policy.load(os.fspath(path)))
        return policy

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the changes as a policy file, atomically."""
        self._native.save(os.fspath(path))

    def explain(self, op: Any, dtype: DtypeLike = "bf16", *, scope: str = "") -> str:
        """The class of an op or a family, at the module path `scope`, and the reason for it."""
        return self._native.explain(_op_name(op), parse_dtype(dtype, "dtype"), scope)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Policy is immutable; make a new one")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self._native.toml == other._native.toml

    def __hash__(self) -> int:
        return hash(self._native.toml)

    def __repr__(self) -> str:
        return f"<mezzo.Policy\n{self._native.toml}>"

    def __getstate__(self) -> str:
        return self._native.toml

    def __setstate__(self, toml: str) -> None:
        object.__setattr__(self, "_native", _core.Policy(toml))

    def __deepcopy__(self, memo: object) -> "Policy":
        return self


_DEFAULT = Policy.__new__(Policy)
_DEFAULT.__setstate__("")


def as_policy(policy: PolicyLike) -> Policy:
    if policy is None:
        return _DEFAULT
    if isinstance(policy, Policy):
        return policy
    if isinstance(policy, str | os.PathLike):
        return Policy.load(policy)
    raise TypeError(f"policy must be a mezzo.Policy or a path, but got {type(policy).__name__}")


def with_rules(policy: Policy, rules: Iterable[Mapping[str, Any]]) -> Policy:
    """`policy` with more rules, which win over its own."""
    keys = tomllib.loads(policy._native.toml)
    del keys["version"]
    own = keys.pop("rule", [])
    return Policy(**keys, rules=[*(own if isinstance(own, list) else [own]), *rules])


def _op_name(op: object) -> str:
    if isinstance(op, str):
        return op
    op = getattr(op, "overloadpacket", op)
    # An op of torch.ops, or what torch.library.custom_op returns.
    name = getattr(op, "_qualified_op_name", None) or getattr(op, "_qualname", None)
    if isinstance(name, str):
        return name
    if type(op).__name__ == "dtype":
        return str(op)
    raise TypeError(
        f'a policy takes names such as "softmax" or "aten::mm", or ops of torch.ops, but got {op!r}'
    )


def _as_toml(value: object) -> str:
    if isinstance(value, bool | str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, Mapping):
        pairs = (f"{_as_toml(str(k))} = {_as_toml(v)}" for k, v in value.items() if v is not None)
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, Iterable) and not callable(value):
        items = [_as_toml(item) for item in value]
        return "[" + ", ".join(sorted(items) if isinstance(value, set | frozenset) else items) + "]"
    return _as_toml(_op_name(value))
