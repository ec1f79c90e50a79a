import subprocess
import sys

import pytest

from mezzo.demo import _gpt, _report, _training


def demo(*arguments, cwd):
    command = [sys.executable, "-m", "mezzo.demo", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


def test_the_demo_compares_three_runs_on_a_text_and_saves_a_plot(tmp_path):
    (tmp_path / "text.txt").write_text("Grüße aus dem Süden. " * 125)
    result = demo("--text", "text.txt", "--steps", "2", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines() if " MiB " in line]
    assert losses == pytest.approx([losses[0]] * 3, rel=0.01)
    assert (tmp_path / "mezzo-demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "absent.txt"], "cannot read absent.txt"),
        (["--text", "/dev/null"], "has 0 bytes"),
        (["--plot", "absent/plot.png"], "cannot write"),
    ],
)
def test_bad_arguments_stop_it_before_it_trains(tmp_path, arguments, message):
    result = demo(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_run_that_cannot_finish_in_time_is_cut_short_and_says_so(monkeypatch):
    monkeypatch.setattr(_training, "SECONDS_FOR_A_SLOW_RUN", 0)
    run = _training.Run(_training.Recipe("slow"), _gpt.read_text(None), 300)
    run.advance(300, seconds_per_step=0)
    result = run.result()
    assert "slow was cut short after 1 of 300 steps" in _report.table([result], 300)
