"""Arguments that may be one object or several."""

from typing import Any, TypeVar

T = TypeVar("T")


def listed(given: Any, kind: type[T], argument: str) -> list[T]:
    """One `kind`, or a list or tuple of them, as a list without repeats."""
    items = list(given) if isinstance(given, list | tuple) else [given]
    wrong = [type(item).__name__ for item in items if not isinstance(item, kind)]
    if wrong or not items:
        got = wrong[0] if wrong else "an empty list"
        raise TypeError(f"{argument} must be a torch {kind.__name__} or a list of them, not {got}")
    return list(dict.fromkeys(items))
