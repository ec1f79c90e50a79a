"""Scripts for torch.amp run unedited. The oracle is the same script without mezzo."""

import contextlib
import functools
import io
import json
import runpy
import sys
import warnings

import pytest
import torch

from apart import apart, join_one_rank
from mezzo import amp
from toys import FIXTURES

pytestmark = pytest.mark.usefixtures("device")
SCRIPTS = ["gpt", "gan", "ddp"]


@apart
def run(script, device, dtype, *arguments, install=None):
    if install is not None:
        amp.install(**install)
    if script == "ddp":
        join_one_rank(device)
    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
    sys.argv = [script, "--device", device, "--dtype", dtype, *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(FIXTURES / f"amp_scripts/{script}.py"), run_name="__main__")
    return json.loads(output.getvalue()) | {"fused": amp._summary.tally.fused}


stock = functools.cache(run)


@pytest.mark.parametrize("name", ["bf16", "fp16"])
@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("has_autocast", [True, False], ids=["its own", "dtype"])
def test_a_script_ends_at_fp32s_loss(script, device, name, has_autocast):
    install = {} if has_autocast else {"dtype": name}
    result = run(script, device, name if has_autocast else "fp32", install=install)
    expected = stock(script, device, "fp32")
    assert result["loss"] == pytest.approx(expected["loss"], rel=0.01)
    assert result["loss"] != expected["loss"]
    assert result["fused"] >= len(result["scales"]) - 2


@pytest.mark.parametrize(
    ("script", "more"), [*((script, ()) for script in SCRIPTS), ("gpt", ("--fused",))]
)
def test_scales_and_skipped_steps_follow_torchs(script, more, device):
    arguments = (script, device, "fp16", *more, "--overflows", 0, 5, 6, 7, 18)
    result, expected = run(*arguments, install={}), run(*arguments)
    assert (result["scales"], result["taken"]) == (expected["scales"], expected["taken"])
    assert len(set(result["scales"])) > 3
    assert result["taken"] != stock(script, device, "fp32")["taken"]
    assert result["loss"] == pytest.approx(expected["loss"], rel=0.01)


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_a_checkpoint_from_either_side_resumes_on_the_other(name, device, tmp_path):
    def in_halves(first, second, file):
        arguments = ("gpt", device, name, "--checkpoint", tmp_path / file, "--steps")
        run(*arguments, 7, install=first)
        return run(*arguments, 14, install=second)

    whole = run("gpt", device, name, "--steps", 14, install={})
    assert in_halves({}, {}, "same.pt")["loss"] == whole["loss"]
    for result in (in_halves({}, None, "to torch.pt"), in_halves(None, {}, "to mezzo.pt")):
        assert result["loss"] == pytest.approx(whole["loss"], rel=0.01)
        assert (result["scales"], result["taken"]) == (whole["scales"][7:], 14)

    def layout(file):
        stored = torch.load(tmp_path / file, map_location="cpu")
        leaves, _ = torch.utils._pytree.tree_flatten_with_path(stored)
        return {path: getattr(leaf, "dtype", type(leaf)) for path, leaf in leaves}

    assert layout("to torch.pt") == layout("to mezzo.pt")
