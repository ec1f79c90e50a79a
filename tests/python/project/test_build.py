"""A build serves one minor version of torch, and says what to do about another."""

import importlib.metadata
import json
import sys
import tomllib

import pytest
import torch

from mezzo import _build
from toys import REPOSITORY, run_python

MINOR = ".".join(torch.__version__.split(".")[:2])


def error_for(version):
    with pytest.raises(ImportError) as caught:
        _build.require_torch(version)
    return str(caught.value)


def test_only_the_minor_version_counts():
    _build.require_torch(f"{MINOR}.9+cu130")
    error = error_for("2.99.0a0+git12345")
    assert f"built for torch {MINOR}, but torch 2.99.0a0" in error
    assert f"pip install 'torch=={MINOR}.*'" in error


def test_a_torch_that_no_build_serves_is_upgraded_first():
    assert "pip install --upgrade torch && pip install --force" in error_for("2.9.1")
    assert "--upgrade" not in error_for("3.0.0")


def test_the_oldest_torch_is_the_one_that_the_build_accepts():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    major, minor = _build.OLDEST_TORCH
    assert project["optional-dependencies"]["torch"] == [f"torch>={major}.{minor}"]


def test_a_build_without_torch_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "mezzo._built_for", None)
    assert "built without torch" in error_for(torch.__version__)


@pytest.mark.parametrize(
    ("fake", "cure"),
    [("None", "pip install torch"), ("Namespace(__version__='2.1.0')", "--upgrade torch")],
)
def test_every_function_explains_a_torch_that_is_missing_or_too_old(fake, cure):
    run_python(f"""
        import sys
        from argparse import Namespace
        import mezzo, pytest
        sys.modules["torch"] = {fake}
        for name in set(mezzo.__all__) - {{"LossScale", "Policy"}}:
            with pytest.raises(ImportError, match={cure!r}):
                getattr(mezzo, name)
    """)


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "1f"}}, "git+file:///a@1f"),
        ({"url": "file:///a&b", "dir_info": {}}, "'file:///a&b'"),
        ({"url": "file:///a.whl", "archive_info": {}}, "<mezzo's source folder or git URL>"),
        (None, "<mezzo's source folder or git URL>"),
    ],
)
def test_the_command_builds_from_where_pip_took_the_sources(origin, source, tmp_path, monkeypatch):
    if origin:
        (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    installed = importlib.metadata.PathDistribution(tmp_path)
    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: installed)
    assert f" {source}\n" in error_for("2.99.0")
