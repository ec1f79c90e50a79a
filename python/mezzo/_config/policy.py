"""The policy: which ops run in which type."""

import json
import os
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from mezzo import _core
from mezzo._config.dtypes import DtypeLike, parse_dtype
from mezzo._pickles import public_in

PolicyLike: TypeAlias = "Policy | str | os.PathLike[str] | None"
_Ops: TypeAlias = Iterable[Any]


@public_in("mezzo")
class Policy:
    """Says which ops run in which type: the built-in policy, with your changes. It is immutable.

    Each list takes families (`"matmul"`), qualified names (`"aten::cumsum"`, `"mylib::op"`) and
    `torch.ops` objects.

    Args:
        low: Ops that run in 16 bits.
        fp32: Ops that run in fp32.
        mixed: Ops that compute in fp32, but read and write the type of their data.
        follow: Ops that run in the widest type among their inputs.
        banned: Ops that are an error outside an fp32 region.
        fp16: More such lists, by these names, that hold only for fp16.
        bf16: The same for bf16.
        rules: Dicts with the keys of a `[[rule]]` in a policy file. A later one wins.
        unknown: What an op in no list causes: "warn", "error" or "ignore".

    Example:
        policy = mezzo.Policy(fp32=["softmax"], rules=[{"scope": "head", "class": "fp32"}])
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
        self.__setstate__(_document(given))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        """Reads a policy file.

        Args:
            path: A TOML file, as docs/policy.md describes it.

        Raises:
            ValueError: The file has a mistake. The message gives its line, and a suggestion.

        Example:
            policy = mezzo.Policy.load("policy.toml")
        """
        return cls._wrapping(_core.Policy.load(os.fspath(path)))

    @classmethod
    def _wrapping(cls, native: _core.Policy) -> "Policy":
        policy = cls.__new__(cls)
        object.__setattr__(policy, "_native", native)
        return policy

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes this policy's changes to the built-in one as a policy file.

        Args:
            path: Is replaced only by a complete file.

        Example:
            mezzo.Policy(fp32=["softmax"]).save("policy.toml")
        """
        self._native.save(os.fspath(path))

    def explain(self, op: Any, dtype: DtypeLike = "bf16", *, scope: str = "") -> str:
        """Says in a sentence which class an op has, and why.

        Args:
            op: An op or a family, as in the lists.
            dtype: The 16-bit type of the run.
            scope: The path of the module that calls the op.

        Example:
            print(policy.explain("aten::linear", "fp16", scope="head"))
        """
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


_DEFAULT = Policy._wrapping(_core.Policy(""))


def as_policy(policy: PolicyLike) -> Policy:
    if policy is None:
        return _DEFAULT
    if isinstance(policy, Policy):
        return policy
    if isinstance(policy, str | os.PathLike):
        return Policy.load(policy)
    raise TypeError(f"policy must be a mezzo.Policy or a path, but got {type(policy).__name__}")


def with_rules(
    policy: Policy, rules: Iterable[Mapping[str, Any]], *, before_scoped: bool = False
) -> Policy:
    """`policy` with more rules, which win over its own.

    With `before_scoped` they give way to the scoped rules that follow its last general one.
    """
    keys = tomllib.loads(policy._native.toml)
    own = keys.pop("rule", [])
    own = own if isinstance(own, list) else [own]
    general = (index + 1 for index, rule in enumerate(own) if "scope" not in rule)
    place = max(general, default=0) if before_scoped else len(own)
    keys["rule"] = [*own[:place], *rules, *own[place:]]
    return Policy._wrapping(_core.Policy(_document(keys)))


def _document(keys: Mapping[str, object]) -> str:
    values = {key: _as_toml(value) for key, value in keys.items() if value is not None}
    lines = (f"{key} = {value}" for key, value in values.items() if value not in {"[]", "{}"})
    return "\n".join(lines)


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
