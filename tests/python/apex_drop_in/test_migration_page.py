"""The names in docs/migration.md are real, and none is missing. test_docs.py runs its examples."""

import pkgutil
import re

import torch

from mezzo import apex
from toys import REPOSITORY

PAGE = (REPOSITORY / "docs" / "migration.md").read_text()


def test_every_name_of_mezzo_and_torch_exists():
    paths = re.findall(r"`((?:mezzo|torch)\.[\w.]+)", PAGE)
    assert len(paths) > 40
    for path in paths:
        pkgutil.resolve_name(path)


def test_every_name_of_the_drop_in_and_of_torch_amp_is_mapped():
    modules = [getattr(apex, name) for name in apex.__all__ if name != "install"]
    names = {name for module in modules for name in module.__all__}
    names |= {name for name, value in vars(torch.amp).items() if callable(value) and name[0] != "_"}
    assert not {name for name in names if not re.search(rf"[`.]{name}[`(]", PAGE)}
