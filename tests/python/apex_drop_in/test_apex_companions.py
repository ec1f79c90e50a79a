"""`apex.fp16_utils`, and the optimizers and layers that scripts import beside amp."""

import copy
import math

import pytest
import torch
from torch import nn

from apex_toys import backward, fresh_amp, initialized, step  # noqa: F401
from mezzo.apex import amp, fp16_utils, normalization, optimizers, parallel
from mezzo.apex.fp16_utils import FP16_Optimizer
from toys import FIXTURES, Weight, assert_identical, loss_of, mlp, through_a_file


def half_weight(optimizer_type=torch.optim.SGD, lr=1, **options):
    model = Weight(torch.ones(4).half(), lambda weight, factor=1: weight.float().sum() * factor)
    return model, FP16_Optimizer(optimizer_type(model.parameters(), lr=lr), **options)


def train(model, optimizer, factors):
    overflows = []
    for factor in factors:
        optimizer.zero_grad()
        optimizer.backward(model(factor))
        optimizer.step()
        overflows.append(optimizer.overflow)
    return overflows


def master_of(optimizer):
    return optimizer.state_dict()["fp32_from_fp16"][0][0]


def test_gradients_and_updates_too_small_for_fp16_count():
    model, optimizer = half_weight(lr=2**16, static_loss_scale=1024.0)
    train(model, optimizer, [2**-30] * 16)
    assert model.weight.unique().item() == 1 - 2**-10


def test_a_dynamic_scale_follows_its_arguments_and_overflows_are_skipped(capsys):
    arguments = {"init_scale": 2**32, "scale_window": 2, "scale_factor": 4}
    model, optimizer = half_weight(dynamic_loss_scale=True, dynamic_loss_args=arguments)
    assert train(model, optimizer, [2**-14] * 5) == [True] * 3 + [False] * 2
    assert (optimizer.loss_scale, master_of(optimizer)[0].item()) == (2**31, 1 - 2**-13)
    assert capsys.readouterr().out.count("Gradient overflow") == 3


def test_clipping_sees_true_gradients_and_reports_an_overflow():
    model, optimizer = half_weight(static_loss_scale=8)
    optimizer.loss_scale = 1024
    optimizer.backward(model(64))
    assert (optimizer.clip_master_grads(1), optimizer.inspect_master_grad_data()) == (-1, None)
    model.zero_grad()  # With no step in between.
    optimizer.backward(model(1), update_master_grads=False)
    optimizer.backward(model(2), update_master_grads=False)
    optimizer.update_master_grads()
    assert optimizer.inspect_master_grad_data()[0][0].tolist() == [3] * 4
    assert (optimizer.overflow, optimizer.clip_master_grads(1)) == (False, 6)
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.step()
    assert model.weight.tolist() == [0.75] * 4


def test_a_closure_may_be_evaluated_many_times():
    model, optimizer = half_weight(torch.optim.LBFGS, static_loss_scale=16)

    def closure():
        optimizer.zero_grad()
        loss = (model.weight.float() - torch.arange(4)).square().sum()
        optimizer.backward(loss)
        return loss

    assert optimizer.step(closure).item() == 6
    assert model.weight.tolist() == pytest.approx([0, 1, 2, 3], abs=1e-3)


@pytest.mark.parametrize("model_first", [True, False])
def test_a_resumed_fp16_optimizer_equals_the_unbroken_one(model_first):
    model, optimizer = half_weight(torch.optim.Adam, 1e-3, dynamic_loss_scale=True)
    train(model, optimizer, [1, 0.3, 0.1])
    stored = through_a_file([model.state_dict(), optimizer.state_dict()])
    resumed = half_weight(torch.optim.Adam)
    for part, state in list(zip(resumed, stored, strict=True))[:: 1 if model_first else -1]:
        part.load_state_dict(state)
    for run in ((model, optimizer), resumed):
        train(*run, [0.2, 4, 0.7])
    assert_identical(master_of(resumed[1]), master_of(optimizer))
    assert resumed[1].state_dict()["loss_scaler"] == {"loss_scale": 16384, "unskipped": 1}


def test_a_stored_fp16_optimizer_still_opens_and_a_misfit_loads_nothing():
    """It holds an overflow, then three Adam steps of 1e-3 from a weight of 1."""
    stored = torch.load(FIXTURES / "apex_v1.pt", weights_only=False)["fp16_optimizer"]
    _, optimizer = half_weight(torch.optim.Adam)
    with pytest.raises(ValueError, match="shapes"):
        optimizer.load_state_dict(stored)
    with pytest.raises(ValueError, match="lacks the keys"):
        optimizer.load_state_dict(stored["optimizer_state_dict"])
    assert (optimizer.loss_scale, dict(optimizer.state)) == (1, {})
    model = Weight(torch.zeros(1, 1).half(), lambda weight, factor: weight.sum())
    optimizer = FP16_Optimizer(torch.optim.Adam(model.parameters()))
    optimizer.load_state_dict(stored)
    train(model, optimizer, [1])
    assert (optimizer.loss_scale, master_of(optimizer).item()) == (32768, pytest.approx(0.996))


def test_amp_takes_only_the_optimizer_inside_also_after_it_was_used():
    model = mlp()
    wrapped = FP16_Optimizer(torch.optim.SGD(model.parameters(), lr=0.1))
    with pytest.raises(RuntimeError, match=r"`\.optimizer`"):
        amp.initialize(model, wrapped)
    wrapped.load_state_dict(wrapped.state_dict())
    amp.initialize(model, wrapped.optimizer, opt_level="O2", loss_scale=128, verbosity=0)
    step(loss_of(model), wrapped.optimizer)
    plain = mlp()
    loss_of(plain).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)


def test_network_to_half_keeps_batch_norms_exact_and_apexs_keys():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    nn.init.constant_(model[1].running_var, 1e6)
    halved = fp16_utils.network_to_half(model)
    stored = halved.state_dict()
    assert (stored["1.0.weight"].dtype, stored["1.1.running_var"][0]) == (torch.float16, 1e6)
    assert halved(torch.randn(4, 2)).dtype == torch.float16


@pytest.mark.parametrize("flat", [False, True])
def test_masters_kept_by_hand_gather_small_updates(flat):
    model = nn.ModuleList([Weight(torch.ones(2, 3)), Weight(torch.ones(2)), Weight(torch.ones(1))])
    model.half()[2].requires_grad_(False)
    weights, masters = fp16_utils.prep_param_lists(model, flat_master=flat)
    optimizer = torch.optim.SGD(masters, lr=2**-13)
    for _ in range(8):
        model.zero_grad()
        model[0]().backward()
        fp16_utils.model_grads_to_master_grads(weights, masters, flat_master=flat)
        optimizer.step()
        fp16_utils.master_params_to_model_params(weights, masters, flat_master=flat)
    assert len(masters) == (1 if flat else 2)
    assert [part.weight.unique().item() for part in model] == [1 - 2**-10, 1, 1]


def adam_by_formula(gradients, bias_correction, adam_w_mode, lr=0.1, decay=0.5):
    weight, mean, square = 1, 0, 0
    for count, gradient in enumerate(gradients, start=1):
        gradient += 0 if adam_w_mode else decay * weight
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        first, second = (1 - 0.9**count, 1 - 0.999**count) if bias_correction else (1, 1)
        update = mean / first / (math.sqrt(square / second) + 1e-8)
        weight -= lr * (update + (decay * weight if adam_w_mode else 0))
    return weight


@pytest.mark.parametrize("stored_as", ["fp32", "fp16", "O2"])
@pytest.mark.parametrize("adam_w_mode", [True, False])
@pytest.mark.parametrize("bias_correction", [True, False])
def test_fused_adam_follows_the_formula(bias_correction, adam_w_mode, stored_as):
    model = Weight(torch.ones(1, 1, dtype=torch.half if stored_as == "fp16" else torch.float))
    optimizer = optimizers.FusedAdam(
        model.parameters(), 0.1, bias_correction, adam_w_mode=adam_w_mode, weight_decay=0.5
    )
    if stored_as == "O2":
        amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
    gradients = [2**-16, -0.25, 0.5]  # The square of the first is no fp16 number.
    for gradient in gradients:
        optimizer.zero_grad()
        (model() * gradient).backward()
        optimizer.step()
    expected = adam_by_formula(gradients, bias_correction, adam_w_mode)
    assert next(amp.master_params(optimizer)).item() == pytest.approx(expected, abs=1e-6)
    assert optimizer.state[model.weight]["step"] == 3


def test_fused_adam_resumes_from_apexs_checkpoint():
    group = {"lr": 0.1, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8}
    group |= {"weight_decay": 0.5, "step": 1, "params": [0]}
    moments = {"exp_avg": torch.tensor([0.1]), "exp_avg_sq": torch.tensor([0.001])}
    model = Weight(torch.tensor([adam_by_formula([1], True, True)]))
    optimizer = optimizers.FusedAdam(model.parameters())
    optimizer.load_state_dict({"state": {0: moments}, "param_groups": [group]})
    model, optimizer = copy.deepcopy((model, optimizer))
    (model() * 2).backward()
    optimizer.step()
    optimizer.zero_grad()
    assert model.weight.item() == pytest.approx(adam_by_formula([1, 2], True, True), abs=1e-6)
    assert model.weight.grad is None


def test_fused_sgd_is_sgd_and_keeps_zeroed_gradients():
    model = Weight(torch.ones(1, 1))
    optimizer = optimizers.FusedSGD(model.parameters(), 0.25, 0.5)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=8, verbosity=0)
    step(model(), optimizer)
    optimizer.zero_grad()
    optimizer.step()
    assert model.weight.item() == 1 - 0.25 * (1 + 0.5)


@pytest.mark.parametrize("name", ["FusedAdam", "FusedSGD"])
def test_the_fused_optimizers_take_the_fused_step_and_their_subclasses_their_own(name):
    def run(kind):
        model, optimizer = initialized(mlp(), kind, opt_level="O2", loss_scale=128)
        seen = []
        model[0].weight.register_hook(lambda _: seen.append("pass"))
        engine = optimizer._mezzo
        own_step = engine.original_step
        engine.original_step = lambda **kwargs: (seen.append("own step"), own_step(**kwargs))
        step(loss_of(model), optimizer)
        optimizer.zero_grad()
        optimizer.step(lambda: backward(loss_of(model, 1), optimizer))
        return seen, model.state_dict()

    kind = getattr(optimizers, name)
    (fused, actual), (general, expected) = run(kind), run(type("Child", (kind,), {}))
    assert (fused, general) == (["pass"] * 2, ["pass", "own step"] * 2)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


class Lookahead(torch.optim.Optimizer):
    """As such wrappers are written: without `Optimizer.__init__`."""

    def __init__(self, weights, lr):
        self.inner = torch.optim.SGD(weights, lr)
        self.param_groups, self.state = self.inner.param_groups, {}

    def step(self):
        self.inner.step()

    def zero_grad(self):
        self.inner.zero_grad()


def test_a_wrapper_of_an_optimizer_steps_at_o1_and_is_refused_in_time_at_o2():
    model = Weight(torch.ones(1, 1))
    with pytest.raises(ValueError, match=r'Lookahead.*opt_level="O1"'):
        initialized(model, Lookahead, opt_level="O2")
    model, optimizer = initialized(model, Lookahead)
    step(model(), optimizer)
    step(model() * math.inf, optimizer)
    assert model.weight.item() == pytest.approx(0.99)
    Lookahead(mlp().parameters(), 1).step()  # The class is as it was.


def test_the_layers_are_torchs():
    x = torch.randn(3, 4)
    norm = normalization.FusedLayerNorm(4, 0.5, True, True)
    expected = (x - x.mean(1, keepdim=True)) / (x.var(1, False, keepdim=True) + 0.5).sqrt()
    torch.testing.assert_close(norm(x), expected)
    assert list(norm.state_dict()) == ["weight", "bias"]
    model = nn.Sequential(nn.BatchNorm1d(4))
    weight = model[0].weight
    model = amp.initialize(parallel.convert_syncbn_model(model), opt_level="O2", verbosity=0)
    assert isinstance(model[0], nn.SyncBatchNorm)
    assert (model[0].weight is weight, weight.dtype) == (True, torch.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: optimizers.FusedAdam(m.parameters(), max_grad_norm=1), "clip_grad_norm_"),
        (lambda m: optimizers.FusedSGD(m.parameters(), wd_after_momentum=True), "SGDW"),
        (lambda m: parallel.convert_syncbn_model(m, channel_last=True), "channels_last"),
        (parallel.DistributedDataParallel, "init_process_group"),
        (lambda m: parallel.DistributedDataParallel(m, retain_allreduce_buffers=True), "retain_"),
        (lambda m: parallel.DistributedDataParallel(nn.Embedding(1, 1, sparse=True)), "sparse"),
    ],
)
def test_what_is_not_served_is_refused_by_name(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(mlp())
