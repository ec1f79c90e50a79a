"""Pins the public Python names and their signatures. Each line of the fixture is a promise.

A new name or argument goes into the fixture too: run this file with `python`.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import mezzo
from mezzo._diagnose import Diagnosis, Finding
from mezzo._train.loop import Stats

PINNED = Path(__file__).parents[2] / "fixtures/public_surface.txt"


def public_modules(package):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith(("_", "lib")) and found.name != "demo":
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("mezzo")


def signature(value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # An exception class.
        return ""
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return str(inspect.Signature(bare))


def lines_of(name, value):
    yield name + (signature(value) if callable(value) and is_ours(value) else "")
    if inspect.isclass(value) and is_ours(value):
        yield from members_of(name, value)


def members_of(name, value):
    members = {
        key: v for base in value.__mro__[::-1] if is_ours(base) for key, v in vars(base).items()
    }
    if dataclasses.is_dataclass(value):
        members |= dict.fromkeys(field.name for field in dataclasses.fields(value))
    for key in sorted(key for key in members if not key.startswith("_")):
        member = getattr(value, key, None)
        yield f"{name}.{key}{signature(member) if inspect.isroutine(member) else ''}"


def surface():
    results = (Diagnosis, Finding, Stats)
    return [line for result in results for line in members_of(result.__name__, result)] + [
        line
        for module in public_modules(mezzo)
        for name in module.__all__
        for line in lines_of(f"{module.__name__}.{name}", getattr(module, name))
    ]


def test_the_public_names_and_signatures_are_the_pinned_ones():
    """In a process of its own, because torch may add a `step` to an optimizer's class in use."""
    code = f"import {__name__} as module; print(*module.surface(), sep='\\n')"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent)
    assert found.decode().splitlines() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
