"""Sessions with mezzo's own provider on the newest runtime, whose options have other meanings."""

import subprocess
from pathlib import Path

import onnxruntime
import pytest

from tests.python.provider.test_provider_attention import *  # noqa: F403
from tests.python.provider.test_provider_graphs import *  # noqa: F403
from tests.python.provider.test_session_use import *  # noqa: F403
from tests.python.provider.test_session_use import FOLDER_KEY, saved, scaling

OPEN_SESSION = Path(__file__).parents[2] / "build" / "release" / "tests" / "open_session"


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_in_cpp_weights_come_from_the_folder_that_the_options_name(tmp_path, dtype):
    path = saved(scaling(1, dtype), tmp_path / "model")
    path.with_suffix(".onnx.data").unlink()
    folder = saved(scaling(2, dtype), tmp_path / "weights").parent
    runtime = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*"))
    command = [OPEN_SESSION, runtime, path, FOLDER_KEY, folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "2\n"), done.stderr
