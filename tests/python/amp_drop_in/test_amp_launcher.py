"""`python -m mezzo.amp` starts a script as `python` would."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
from test_amp_scripts import run

from toys import FIXTURES


def python(*arguments, cwd=None, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables,
        timeout=120,
        # A shell's background job would hand down that it ignores Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("print(sys.argv, sys.path[0], __file__, 'torch' in sys.modules); sys.exit(3)", 3),
        ("print(sys.flags, sys.stdout.write_through, sys.warnoptions); 1 / 0", 1),
        ("os.kill(os.getpid(), 15)", -signal.SIGTERM),
        ("os.kill(os.getpid(), 2); time.sleep(9)", -signal.SIGINT),
    ],
)
@pytest.mark.parametrize("script", [["my dir/script.py"], ["-m", "script"]])
def test_arguments_status_signals_and_tracebacks_are_the_scripts(code, status, script, tmp_path):
    (tmp_path / "my dir").mkdir()
    for folder in (tmp_path, tmp_path / "my dir"):
        (folder / "script.py").write_text(f"import os, sys, time; {code}")
    command = [*script, "--dtype", "-m", "--help", "--", "ä b"]
    expected = python("-W", "error", "-u", *command, cwd=tmp_path)
    result = python("-W", "error", "-um", "mezzo.amp", "--dtype=bf16", *command, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (status, expected.stdout)
    assert result.stderr == expected.stderr


def test_another_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    (tmp_path / "script.py").touch()
    result = python("-m", "mezzo.amp", tmp_path / "script.py", PYTHONPATH=str(tmp_path))
    assert result.stdout.splitlines()[-1:] == ["theirs"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the script"),
        (["absent.py"], "there is no file 'absent.py'"),
        (["-m", "absent"], "there is no module 'absent'"),
        (["--dtype", "fp8", "script.py"], "fp8"),
        (["--dtype", "fp32", "script.py"], "fp32"),
        (["--policy", "absent.toml", "script.py"], "absent.toml"),
        (["--policy", "bad.toml", "script.py"], 'did you mean "softmax"'),
        (["--diagnose", "absent/report.html", "script.py"], "is missing"),
        (["--diagnose", "bad.html", "script.py"], "would replace"),
        (["--diagnose", "script.py", "script.py"], "such as report.html"),
    ],
)
def test_a_mistake_is_refused_before_the_script_starts(arguments, message, tmp_path):
    (tmp_path / "script.py").write_text("print('started')")
    (tmp_path / "bad.toml").write_text('fp32 = ["sofmax"]')
    result = python("-m", "mezzo.amp", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_python_that_ignores_the_environment_is_refused(tmp_path):
    result = python("-E", "-m", "mezzo.amp", __file__)
    assert (result.returncode, "call mezzo.amp.install()" in result.stderr) == (2, True)


def test_the_options_reach_a_child_that_imports_mezzo_first(tmp_path):
    (tmp_path / "policy.toml").write_text('fp32 = ["aten::mm"]')
    (tmp_path / "script.py").write_text(
        "import os, subprocess, sys\n"
        "os.chdir('/')\n"
        "code = '''from mezzo._regions import fp32\n"
        "import torch\n"
        "x = torch.ones(1, 1)\n"
        "with torch.autocast('cpu'): print(x.mm(x).dtype, x[None].bmm(x[None]).dtype)'''\n"
        "subprocess.run([sys.executable, '-c', code])"
    )
    options = ["--policy", "policy.toml", "--dtype", "fp16"]
    result = python("-m", "mezzo.amp", *options, "script.py", cwd=tmp_path)
    assert result.stdout == "torch.float32 torch.float16\n", result.stderr
    assert "mezzo: computed in fp16 by your policy" in result.stderr


def test_two_ranks_under_torchrun_follow_torchs_scaler_and_sum_up_once():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    overflows = ["--overflows", 0, 5, 6]
    script = [FIXTURES / "amp_scripts/ddp.py", "--dtype", "fp16", *overflows]
    result = python("-m", "mezzo.amp", *torchrun, f"--master-port={port}", *script)
    assert result.returncode == 0, result.stderr
    first, second = map(json.loads, result.stdout.splitlines())
    expected = run("ddp", "cpu", "fp16", *overflows)
    assert first == second
    assert (first["scales"], first["taken"]) == (expected["scales"], 21)
    assert first["loss"] == pytest.approx(expected["loss"], rel=0.01)
    assert [line for line in result.stderr.splitlines() if line.startswith("mezzo")] == [
        "mezzo: computed in fp16 by the built-in policy, with the fused update in 21 of 24 steps.",
        f"mezzo: skipped 3 of 24 steps, and ended at the loss scale {first['scales'][-1]:g}.",
    ]
