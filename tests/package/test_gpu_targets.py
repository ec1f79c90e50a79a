"""`make test-gpu` and `make bench-gpu` in a bare clone. Run by `make check-package`."""

import shutil

import pytest

from venvs import clone, run


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_they_need_only_nvcc_and_say_when_there_is_no_gpu(tmp_path):
    source = clone(tmp_path / "source")
    for target in ("test-gpu", "bench-gpu"):
        output = run("make", target, cwd=source)
        assert ("No GPU was found" in output) == (not shutil.which("nvidia-smi"))
    assert not (source / ".env").exists()
