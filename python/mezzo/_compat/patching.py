"""Makes the patches that `table` lists, and refuses a feature whose names a library lacks."""

import functools
import importlib
import importlib.metadata
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeAlias

from mezzo._compat import marks
from mezzo._compat.after_import import after_import
from mezzo._compat.table import Feature

# It gets the function that it replaces, and then that function's arguments.
Wrapper: TypeAlias = Callable[..., Any]

_lock = threading.RLock()
_installed: set[Feature] = set()


class Target(NamedTuple):
    owner: Any
    attribute: str


def find(name: str) -> Target | None:
    for spelling in name.split("|"):
        module, _, path = spelling.partition(":")
        *parents, attribute = path.split(".")
        try:
            owner: Any = importlib.import_module(module)
            for parent in parents:
                owner = owner[parent] if isinstance(owner, dict) else getattr(owner, parent)
            getattr(owner, attribute)
        except (AttributeError, ImportError, KeyError):
            continue
        return Target(owner, attribute)
    return None


def _dotted(name: str) -> str:
    return name.rpartition("|")[2].replace(":", ".")


@functools.cache
def attribute_in(name: str) -> str:
    return _dotted(name).rpartition(".")[2]


@functools.cache
def missing_name(feature: Feature) -> str | None:
    return next((name for name in feature.names if find(name) is None), None)


def require(feature: Feature) -> None:
    if name := missing_name(feature):
        _refuse(feature, _dotted(name))


def _refuse(feature: Feature, lacking: str) -> NoReturn:
    library = _dotted(feature.names[0]).partition(".")[0]
    ours, theirs = map(importlib.metadata.version, ("mezzo", library))
    raise RuntimeError(
        f"mezzo {ours} cannot serve {feature.name} with {library} {theirs}, which lacks "
        f"{lacking}; upgrade mezzo, or go back to an earlier {library}"
    )


def patch_object(feature: Feature, target: object, methods: Mapping[str, object]) -> None:
    """The caller has checked the feature, before it changed anything."""
    assert methods.keys() <= set(map(attribute_in, feature.object_patches)), "not in the table"
    vars(target).update(methods)


def install(
    feature: Feature, wrappers: Callable[[], Mapping[str, Wrapper]], concerns: Callable[..., object]
) -> None:
    """Makes the feature's patches once, now or as soon as its module is imported.

    `wrappers` returns them by the names of the attributes. If the library lacks something, the
    patches that can still be made refuse each call for whose arguments `concerns` is true. So a
    use of the feature is noticed, and all else works.
    """
    with _lock:
        if feature not in _installed:
            _installed.add(feature)
            after_import(feature.module, lambda: _patch_all(feature, wrappers, concerns))


def _patch_all(
    feature: Feature, make: Callable[[], Mapping[str, Wrapper]], concerns: Callable[..., object]
) -> None:
    lacking = _dotted(missing_name(feature) or "")
    try:
        wrappers = {} if lacking else make()
    except Exception as error:  # Whatever a library's change causes must not break other features.
        lacking = f"something that mezzo relies on ({error})"

    def refusal(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if lacking and concerns(*args, *kwargs.values()):
            _refuse(feature, lacking)
        return original(*args, **kwargs)

    for name in feature.patches:
        if target := find(name):
            _wrap(target, refusal if lacking else wrappers[attribute_in(name)], feature)


@marks.starts_no_graph
def hide_own_frames(error: BaseException) -> None:
    """Before a bare `raise`. An error that has come from mezzo itself keeps them."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "").startswith("mezzo."):
        entry = entry.tb_next
    error.__traceback__ = entry or error.__traceback__


def _wrap(target: Target, wrapper: Wrapper, feature: Feature) -> None:
    wraps_getter = feature.wraps_getters
    stored = inspect.getattr_static(*target)
    original: Any = getattr(*target)
    if isinstance(stored, property):
        original = stored.fget if wraps_getter else stored.fset

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    def call_unseen(*args: Any, **kwargs: Any) -> Any:
        try:
            return wrapper(original, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    chosen = call_unseen if feature.hides_frames else call
    patched = functools.wraps(original)(marks.passes_through(chosen))
    if isinstance(stored, property):
        setattr(*target, stored.getter(patched) if wraps_getter else stored.setter(patched))
    else:
        setattr(*target, staticmethod(patched) if isinstance(stored, staticmethod) else patched)
