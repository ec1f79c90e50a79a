"""The border with other libraries: the table of patches, and what happens if a name is missing."""

import importlib.metadata
import json
from pathlib import Path

import pytest
import torch

from mezzo._compat import patching, table
from toys import REPOSITORY, run_python

FEATURES = {name: each for name, each in vars(table).items() if isinstance(each, table.Feature)}
HAS_EVERY_FEATURE = torch.__version__ >= "2.13"


def is_private(name):
    attribute = patching.attribute_in(name)
    return name.startswith("torch._") or (
        attribute.startswith("_") and not attribute.endswith("__")
    )


# Those of the trainers are in libraries that eager training never imports.
PRIVATE = [
    (feature, name)
    for feature, each in FEATURES.items()
    for name in each.patches + each.object_patches
    if name.startswith("torch") and is_private(name)
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_installed_libraries_have_every_name_in_the_table():
    features = [each for each in FEATURES.values() if HAS_EVERY_FEATURE or not each.optional]
    names = [name for feature in features for name in feature.names]
    assert len(names) > 70
    assert [name for name in names if patching.find(name) is None] == []


def test_the_manual_lists_every_patch():
    page = (REPOSITORY / "docs/architecture.md").read_text()
    patched = (name for each in FEATURES.values() for name in each.patches + each.object_patches)
    attributes = {patching.attribute_in(name) for name in patched}
    assert {name for name in attributes if f"{name}`" not in page} == set()


def test_importing_all_of_mezzo_patches_nothing():
    run_python("""
        import inspect, sys
        from mezzo._compat import patching, table

        features = [each for each in vars(table).values() if isinstance(each, table.Feature)]
        targets = [patching.find(name) for feature in features for name in feature.patches]
        targets = list(filter(None, targets))
        def found():
            return [inspect.getattr_static(*target) for target in targets], list(sys.meta_path)

        before = found()
        import mezzo.apex.amp, mezzo.hf, mezzo.lightning
        from mezzo.amp import *
        from mezzo import *
        assert found() == before
        initialize(sys.modules["torch"].nn.Linear(1, 1))
        assert found() != before
    """)


@pytest.fixture(scope="module")
def outcomes():
    """For each name, in a process of its own: how training and the name's feature have ended."""
    code = f"import without_a_name; without_a_name.main({PRIVATE!r})"
    return json.loads(run_python(code, cwd=Path(__file__).parent).stdout)


@pytest.mark.parametrize(("feature", "name"), PRIVATE)
def test_a_missing_name_turns_off_only_its_own_feature(outcomes, feature, name):
    training, use = outcomes[name]
    assert training == "passed"
    if feature == "CLIPPING":  # With no patch to refuse it, it counts as clipping by hand.
        assert "Take the gradients from mezzo.master_params" in use
        return
    ours = importlib.metadata.version("mezzo")
    assert f"mezzo {ours} cannot serve {FEATURES[feature].name} with torch " in use
    assert f"torch {torch.__version__.partition('+')[0]}" in use
