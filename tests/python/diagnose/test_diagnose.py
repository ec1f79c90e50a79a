"""What `diagnose` finds, and that its policies cure it. The oracle is the plain fp32 model."""

import copy
import math
import re

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import faults
import mezzo
from faults import FAULTS, Host
from toys import Weight, backward, loss_of, mlp, prepared, relative_error, true_gradients

TOLERANCES = {"fp16": 0.01, "bf16": 0.05}


def errors_in_training(model, loss_fn, **settings):
    """Of the outputs and of the worst weight's gradient, in the first step that is not skipped."""
    plain, mixed = copy.deepcopy(model).eval(), copy.deepcopy(model).eval()
    loss_fn(plain).backward()
    mixed, optimizer = prepared(mixed, torch.optim.SGD, lr=0, **settings)
    for _ in range(24):
        optimizer.zero_grad()
        backward(loss_fn(mixed), optimizer)
        found = true_gradients(optimizer)
        if all(gradient.isfinite().all() for gradient in found):
            break
        optimizer.step()
    inputs = faults.batch()[0]
    gradients = [relative_error(a, b.grad) for a, b in zip(found, plain.parameters(), strict=True)]
    return relative_error(mixed(inputs), plain(inputs)), torch.tensor(gradients).max().item()


def trains_well(model, dtype, policy):
    try:
        outputs, gradients = errors_in_training(model, faults.loss_of, dtype=dtype, policy=policy)
    except ValueError:  # A weight does not fit.
        return False
    return outputs <= TOLERANCES[dtype] and gradients <= 0.1


@pytest.mark.filterwarnings("ignore:mezzo has skipped")
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_planted_fault_is_named_first_and_cured(fault, tmp_path):
    model = Host(fault())
    report = mezzo.diagnose(model, faults.loss_of, dtype=fault.dtype)
    first = report.findings[0]
    assert first.module.startswith("body.1")
    assert (first.op, first.phase, first.kind) == fault.expected
    assert report.passed

    report.policy.save(tmp_path / "cure.toml")
    assert not trains_well(model, fault.dtype, None)
    assert trains_well(model, fault.dtype, tmp_path / "cure.toml")
    cured = mezzo.initialize(model, dtype=fault.dtype, policy=report.policy)
    far_away = [cured.stem[0], cured.head[2]]
    assert [layer.weight.element_size() for layer in far_away] == [2, 2]


def tiny_transformer(kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    extra = {"bos_token_id": 0, "eos_token_id": 0} if kind == "gpt2" else {"intermediate_size": 64}
    config = transformers.AutoConfig.for_model(kind, **sizes, **extra)
    auto = (
        transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    )
    tokens, mask = torch.randint(50, (4, 12)), torch.ones(4, 12, dtype=torch.long)
    mask[0, 8:] = 0
    model = auto.from_config(config, attn_implementation="eager" if kind == "gpt2" else "sdpa")
    return model, lambda model: model(tokens, attention_mask=mask, labels=tokens).loss


def cnn():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.Dropout2d(0.2), nn.Flatten(), nn.Linear(200, 5))
    images, labels = torch.randn(8, 3, 16, 16), torch.randint(5, (8,))
    return model, lambda model: F.cross_entropy(model(images), labels)


def lstm():
    x = torch.randn(7, 4, 8)
    return nn.LSTM(8, 16, 2, dropout=0.2), lambda model: model(x)[0].square().mean()


class Noisy(nn.Linear):
    def forward(self, x):
        mean = super().forward(x)
        return mean + torch.randn_like(mean) * torch.empty_like(mean).uniform_()


HEALTHY = {
    "mlp": lambda: (mlp(), loss_of),
    "host": lambda: (Host(nn.Identity()), faults.loss_of),
    "noisy": lambda: (Noisy(8, 4), loss_of),
    "cnn": cnn,
    "lstm": lstm,
    "bert": lambda: tiny_transformer("bert"),
    "gpt2": lambda: tiny_transformer("gpt2"),
    "llama": lambda: tiny_transformer("llama"),
}


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_has_no_findings(name, dtype):
    report = mezzo.diagnose(*HEALTHY[name](), dtype=dtype)
    assert (report.findings, report.policy, report.passed) == ([], mezzo.Policy(), True)
    assert report.low_arithmetic == 1
    assert report.error > 0
    assert "Nothing is wrong" in str(report)


def test_two_faults_are_both_cured():
    model = Host(nn.Sequential(faults.SquaredSum(), faults.Epsilon()))
    report = mezzo.diagnose(model, faults.loss_of, dtype="fp16")
    assert report.findings[0].module == "body.1.0"
    assert "body.1.1" in {finding.module for finding in report.findings}
    assert trains_well(model, "fp16", report.policy)


def test_the_cure_is_added_to_the_users_policy():
    given = mezzo.Policy(fp32=["tanh"], rules=[{"scope": "stem.0", "class": "fp32"}])
    model = mezzo.initialize(Host(faults.SquaredSum()), dtype="fp16", policy=given)
    policy = mezzo.diagnose(model, faults.loss_of, dtype="fp16").policy
    assert policy.explain("aten::tanh").startswith("aten::tanh: fp32")
    cured = mezzo.initialize(Host(faults.SquaredSum()), dtype="fp16", policy=policy)
    assert cured.stem[0].weight.dtype == torch.float32
    assert faults.loss_of(cured).isfinite()


def test_a_tighter_tolerance_is_met_too():
    model = Host(nn.Identity())
    report = mezzo.diagnose(model.eval(), faults.loss_of, dtype="bf16", tolerance=0.002)
    assert errors_in_training(model, faults.loss_of, dtype="bf16")[0] > 0.002
    assert errors_in_training(model, faults.loss_of, dtype="bf16", policy=report.policy)[0] < 0.002
    assert {finding.kind for finding in report.findings} == {"rounding"}


@pytest.mark.parametrize("fault", [faults.AttentionScores, faults.LoudProduct])
def test_the_cure_serves_conversion(fault, tmp_path):
    model, inputs = Host(fault()).eval(), faults.batch()[0]
    policy = mezzo.diagnose(model, faults.loss_of, dtype="fp16").policy
    path, data = tmp_path / "model.onnx", {"x": inputs.numpy()}
    with pytest.warns(DeprecationWarning):  # noqa: PT030
        torch.onnx.export(model, (inputs,), path, input_names=["x"], dynamo=False)
    assert not mezzo.onnx.verify(path, mezzo.onnx.convert(path), data=data).passed
    assert mezzo.onnx.verify(path, mezzo.onnx.convert(path, policy=policy), data=data).passed


def test_the_range_of_loss_scales_follows_the_gradients():
    def loss_fn(model):
        return model(torch.ones(64)).sum() * 2**-30

    report = mezzo.diagnose(Weight(torch.ones(64), torch.mul), loss_fn, dtype="fp16")
    lowest, highest = report.loss_scales
    assert highest == 2 ** (30 + 15)
    # Subnormal numbers are 2^-24 apart, which is 1% of about 2^-17.
    assert 2 ** (30 - 20) <= lowest <= 2 ** (30 - 16)


def test_updates_that_are_too_small_are_a_fault_only_without_masters():
    runs = {level: prepared(mlp(), lr=1e-8, opt_level=level) for level in ("O2", "O3")}
    reports = {level: mezzo.diagnose(run[0], loss_of, dtype="bf16") for level, run in runs.items()}
    assert reports["O2"].findings == []
    assert re.search(r"too small for \d+% of the bf16 weights.*masters keep it", str(reports["O2"]))
    assert {(each.phase, each.kind) for each in reports["O3"].findings} == {("update", "rounding")}
    cured = mezzo.initialize(mlp(), opt_level="O3", policy=reports["O3"].policy)
    assert cured[0].weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("function", "op", "phase"),
    [
        (lambda weight: (weight - 2).log().sum(), "aten::log", "forward"),
        (lambda weight: (weight - 1).sqrt().sum(), "aten::sqrt", "backward"),
    ],
)
def test_it_says_when_fp32_fails_too(function, op, phase):
    model = nn.Sequential(nn.Identity())
    model.forward = lambda: model.inner()
    model.inner = Weight(torch.ones(3), function)
    report = mezzo.diagnose(model, lambda model: model(), dtype="fp16")
    (finding,) = report.findings
    assert (finding.module, finding.op, finding.phase, finding.kind) == ("inner", op, phase, "fp32")
    assert (report.passed, report.policy) == (False, mezzo.Policy())
    assert "in fp32 too" in str(report)


def test_it_says_when_no_policy_helps():
    seeds = iter(range(1000))
    report = mezzo.diagnose(mlp(), lambda model: loss_of(model, next(seeds)), dtype="fp16")
    assert (report.passed, report.policy) == (False, mezzo.Policy())
    assert "changes between calls of loss_fn" in str(report)


def test_a_run_of_skipped_steps_names_the_parameters_and_points_to_diagnose(dtype):
    model, optimizer = prepared(mlp(), dtype=dtype)
    with pytest.warns(UserWarning, match=r"1 of 6 parameters: 3\.bias\..*mezzo\.diagnose") as seen:  # noqa: PT031
        for _ in range(40):
            backward(loss_of(model) + model[3].bias.float().sum() * math.inf, optimizer)
            for weight in list(model.parameters())[:-1]:
                weight.grad.zero_()
            optimizer.step()
            optimizer.zero_grad()
    assert len([each for each in seen if "skipped" in str(each.message)]) == 1
