"""What a graph depends on, beyond what torch knows of. Guards call these before each run."""

import hashlib
import importlib.metadata
from typing import Any

from mezzo._casting.ambient import ambient
from mezzo._casting.scopes import ScopeTracker
from mezzo._core import Dtype
from mezzo._extension import native


def region() -> tuple[Any, ...]:
    """Equal wherever ops are cast alike, so that the layers of a model can share a graph."""
    current = native.current_region()
    if current is None:
        return ()
    policy = current.policy
    return (
        current.dtype.name,
        policy.toml,
        native.scope_class(policy, current.scope),
        current.binds_models,
        native.in_backward(),
        *routes(),
    )


def surroundings() -> tuple[Any, ...]:
    """`region`, and what decides the regions that a graph enters itself."""
    around = region()
    if not around:
        return ambient.facts()
    tracker = ScopeTracker.active()
    return (*around, bool(native.current_model()), tracker and id(tracker.root), ambient.facts())


def routes() -> tuple[bool, bool]:
    return native.widens(Dtype.bf16), native.widens(Dtype.fp16)


def scope() -> str:
    current = native.current_region()
    return "" if current is None else current.scope


def cache_tag() -> str:
    """The hashes of mezzo's files stand for its policy, routes and ops, as no version does."""
    package = importlib.metadata.distribution("mezzo")
    build = package.version, package.read_text("RECORD")
    in_model = bool(native.current_model())
    facts = (build, region(), in_model, routes(), ambient.facts())
    return f"mezzo-{hashlib.sha256(repr(facts).encode()).hexdigest()}"
