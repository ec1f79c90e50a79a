"""Remembers the attributes of objects, so that a change to them can be undone."""

import collections
from collections.abc import Iterable
from typing import Any

CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, collections.deque, list, set)


class Snapshot:
    """The attributes of each holder, and the contents of the containers among them."""

    def __init__(self, holders: Iterable[object]) -> None:
        containers = _containers_in([vars(holder) for holder in holders])
        self._saved = [(container, container.copy()) for container in containers]

    def put_back(self) -> None:
        """If it is interrupted, another call finishes the work. After that it does nothing."""
        while self._saved:
            container, contents = self._saved[-1]
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(contents)
            self._saved.pop()


def _containers_in(values: list[Any]) -> Iterable[Any]:
    """At any depth, since a cache that `forward` fills would keep the tracer's fake tensors."""
    found: dict[int, Any] = {}
    while values:
        value = values.pop()
        if id(value) not in found and (type(value) in CONTAINERS or isinstance(value, tuple)):
            found[id(value)] = value
            values.extend(value.values() if isinstance(value, dict) else value)
    return [value for value in found.values() if not isinstance(value, tuple)]
