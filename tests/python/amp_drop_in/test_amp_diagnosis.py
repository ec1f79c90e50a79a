"""`--diagnose`: the report and the policy for the first batch that scaling cannot cure."""

import warnings

import pytest
import torch
from torch import nn

import mezzo
from apart import apart
from mezzo import amp

pytestmark = pytest.mark.usefixtures("device")


class Magnifier(nn.Module):
    """In fp16 its values overflow between its layers, or else their gradients do."""

    def __init__(self, first, second):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        self.drop = nn.Dropout(0.1)
        with torch.no_grad():
            self.up.weight.copy_(torch.eye(8) * first)
            self.down.weight.copy_(torch.eye(8) * second)

    def forward(self, x):
        self.features = self.up(x)
        return {"y": self.drop(self.down(self.features))}


@apart
def train(device, sizes, loss_factor=1, scales=True, **options):
    """Returns how many of its steps were taken, and a number that the random state decides."""
    amp.install(**options)
    warnings.filterwarnings("ignore", ".*lowest loss scale|mezzo has skipped")
    model = Magnifier(*sizes).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-12)
    scaler = torch.amp.GradScaler(device, 4, enabled=scales)
    for _ in range(4):
        with torch.autocast(device, torch.float16, enabled=scales):
            output = model(torch.rand(16, 8).to(device) * sizes[0] + sizes[0])["y"]
        optimizer.zero_grad()
        scaler.scale(output.float().mean() * loss_factor).backward()
        scaler.step(optimizer)
        scaler.update()
    return int(optimizer.state[model.up.weight].get("step", 0)), torch.rand(1).item()


@pytest.mark.parametrize("scales", [True, False])
@pytest.mark.parametrize(
    ("sizes", "factor"), [((300, 1e-3), 1), ((1e-2, 3e4), 6e6)], ids=["forward", "backward"]
)
def test_the_policy_cures_the_script(device, tmp_path, sizes, factor, scales):
    report, options = tmp_path / "report.html", {"scales": scales, "dtype": "fp16"}
    first = train(device, sizes, factor, diagnose=report, **options)
    assert first == train(device, sizes, factor, **options)
    assert "<html" in report.read_text()
    assert train(device, sizes, factor, policy=tmp_path / "report.toml", **options)[0] > first[0]


def test_a_healthy_run_writes_nothing(device, tmp_path):
    assert train(device, (1, 1), diagnose=tmp_path / "report.html")[0] == 4
    assert list(tmp_path.iterdir()) == []


def test_an_overflow_that_a_lower_scale_cures_gets_no_report(device, tmp_path):
    options = {"scales": False, "dtype": "fp16", "diagnose": tmp_path / "report.html"}
    assert train(device, (1e-2, 3e4), 2000, **options)[0] == 4
    assert list(tmp_path.iterdir()) == []


def test_a_fault_in_the_loss_leaves_the_policy_as_it_is(device, tmp_path):
    train(device, (1, 1), torch.nan, diagnose=tmp_path / "report.html")
    assert mezzo.Policy.load(tmp_path / "report.toml").explain(
        "aten::linear", "fp16", scope="up"
    ) == (mezzo.Policy().explain("aten::linear", "fp16", scope="up"))


@apart
def test_a_diagnosis_that_fails_only_warns(device, tmp_path):
    amp.install(diagnose=tmp_path / "report.html")
    model = Magnifier(300, 1).to(device)
    model.stream = (line for line in ())
    with (
        pytest.warns(UserWarning, match="could not diagnose it"),
        torch.autocast(device, torch.half),
    ):
        model(torch.full((1, 8), 300.0, device=device))
    assert list(tmp_path.iterdir()) == []
