"""Scripts that import `apex` run unedited, each in a process of its own."""

import json
import os
import subprocess
import sys

import pytest

from toys import FIXTURES, run_python


def launch(*arguments, cwd=None):
    return subprocess.run(
        [sys.executable, "-m", "mezzo.apex", *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        timeout=120,
    )


def test_an_unedited_script_trains_to_fp32s_loss():
    result = launch(FIXTURES / "apex_script.py", 150)
    assert result.returncode == 0, result.stderr
    losses = json.loads(result.stdout.splitlines()[-1])
    expected = losses.pop("fp32")
    assert expected["last"] < expected["first"] / 4
    assert losses == dict.fromkeys(["O1", "O2", "by hand"], pytest.approx(expected, rel=0.01))


def test_two_ranks_train_as_one_process_and_skip_together(tmp_path):
    result = launch(FIXTURES / "apex_distributed_script.py", (tmp_path / "meeting").as_uri())
    assert (result.returncode, result.stdout.count("agrees")) == (0, 2), result.stderr


def test_the_launcher_behaves_as_python_does(tmp_path):
    (tmp_path / "my dir").mkdir()
    (tmp_path / "my dir" / "sibling.py").write_text("import sys; print(__name__, sys.argv[1:])")
    (tmp_path / "my dir" / "script.py").write_text(
        "import sibling, subprocess, sys\n"
        "assert 'torch' not in sys.modules\n"
        "code = 'import importlib.util as u; assert u.find_spec(\"apex\")'\n"
        "subprocess.run([sys.executable, '-c', code], check=True)\n"
        "sys.exit(3)"
    )
    result = launch("my dir/script.py", "-m", "--help", "--", "x", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (3, "sibling ['-m', '--help', '--', 'x']\n")
    (tmp_path / "spawning.py").write_text(
        "import importlib.util, multiprocessing\n"
        "def find(): print(importlib.util.find_spec('apex').name)\n"
        "if __name__ == '__main__':\n"
        "    worker = multiprocessing.get_context('spawn').Process(target=find)\n"
        "    worker.start(), worker.join()"
    )
    assert launch("spawning.py", cwd=tmp_path).stdout == "apex\n"
    result = launch("-m", "sibling", "-h", cwd=tmp_path / "my dir")
    assert (result.returncode, result.stdout) == (0, "__main__ ['-h']\n")
    for arguments, message in [
        ((), "name the script"),
        (["a.py"], "no file"),
        (["-m", "a"], "no m"),
    ]:
        result = launch(*arguments, cwd=tmp_path)
        assert (result.returncode, message in result.stderr) == (2, True)


def test_install_gives_apexs_names_and_names_what_replaces_the_rest(tmp_path):
    run_python(
        """
        import importlib.util, sys, types
        import pytest
        import mezzo.apex

        assert importlib.util.find_spec("apex") is None
        sys.modules["apex"] = types.ModuleType("apex")
        with pytest.raises(RuntimeError, match="another apex"):
            mezzo.apex.install()
        del sys.modules["apex"]
        mezzo.apex.install()
        import apex.optimizers.fused_adam
        mezzo.apex.install()
        from apex.amp._amp_state import _amp_state
        from apex.fp16_utils import *
        from apex.fp16_utils.fp16_optimizer import FP16_Optimizer as same
        from apex.parallel.distributed import DistributedDataParallel

        assert apex is mezzo.apex and same is FP16_Optimizer and _amp_state is apex.amp._amp_state
        assert apex.optimizers.fused_adam.FusedAdam is mezzo.apex.optimizers.FusedAdam
        assert not hasattr(apex.amp, "anything")
        from apex.multi_tensor_apply import multi_tensor_applier  # As NVIDIA's examples do.
        assert not multi_tensor_applier.available
        with pytest.raises(NotImplementedError, match="_foreach"):
            multi_tensor_applier()
        for statement, replacement in {
            "from apex.optimizers import FusedLAMB": "Lamb",
            "from apex.parallel.LARC import LARC": "Lars",
            "apex.parallel.SyncBatchNorm": "torch.nn.SyncBatchNorm",
            "from apex.normalization.fused_layer_norm import FusedRMSNorm": "torch.nn.RMSNorm",
            "from apex.contrib.xentropy import SoftmaxCrossEntropyLoss": "cross_entropy",
            "from apex.multi_tensor_apply import MultiTensorApply": "_foreach",
            "import apex.anything": "migration.md",
        }.items():
            with pytest.raises(ImportError, match=replacement):
                exec(statement)

        # apex pickled its scalers whole.
        import torch
        from mezzo.apex._scaler import Saved
        for path, fields, count in [
            ("amp.scaler.LossScaler", {"_loss_scale": 512.0, "_unskipped": 7}, 7),
            ("fp16_utils.loss_scaler.DynamicLossScaler", {"cur_scale": 512.0, "cur_iter": 9}, 0),
        ]:
            home, _, name = f"apex.{path}".rpartition(".")
            theirs = type(name, (), {"__module__": home})
            scaler = theirs()
            vars(scaler).update(fields)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(sys.modules[home], name, theirs)
                torch.save(scaler, "old.pt")
            assert Saved.read(torch.load("old.pt"), "loss_scaler") == Saved(512, count)
        """,
        cwd=tmp_path,
    )
