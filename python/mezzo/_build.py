"""Whether this build fits the installed torch, and the command that makes it fit."""

import importlib
import importlib.metadata
import json
import shlex
from pathlib import Path

OLDEST_TORCH = (2, 11)  # As in pyproject.toml, where the build reads it.


def require_torch(version: str) -> None:
    """What mezzo uses of torch is outside its stable ABI, and another one could crash it."""
    minor = tuple(int(number) for number in version.split(".")[:2])
    try:
        built_for = importlib.import_module("mezzo._built_for").TORCH
    except ModuleNotFoundError:
        built_for = None
    if built_for == _dotted(minor):
        return
    upgrade = "pip install --upgrade torch && " if minor < OLDEST_TORCH else ""
    rebuild = upgrade + _rebuild_command()
    if built_for is None:
        raise ImportError(
            f"this mezzo was built without torch, which must be installed first, in version "
            f"{_dotted(OLDEST_TORCH)} or later. To train, build it again:\n    {rebuild}"
        )
    raise ImportError(
        f"this mezzo was built for torch {built_for}, but torch {version} is installed. "
        f"Either build it again:\n    {rebuild}\nor go back to that torch:\n"
        f"    pip install 'torch=={built_for}.*'"
    )


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _rebuild_command() -> str:
    is_bundled = Path(__file__).with_name("libs").is_dir()
    isolation = "" if is_bundled else " --no-build-isolation"
    source = _source()
    place = shlex.quote(source) if source else "<mezzo's source folder or git URL>"
    return f"pip install --force-reinstall --no-deps --no-cache-dir{isolation} {place}"


def _source() -> str | None:
    """Where pip took the sources from, unless it was given a wheel."""
    try:
        origin = json.loads(
            importlib.metadata.distribution("mezzo").read_text("direct_url.json") or ""
        )
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return None
    url: str = origin["url"]
    if repository := origin.get("vcs_info"):
        return f"{repository['vcs']}+{url}@{repository['commit_id']}"
    return None if url.endswith(".whl") else url
