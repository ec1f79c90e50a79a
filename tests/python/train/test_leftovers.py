"""Code that was written for fp32 never takes a scaled gradient for a true one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import mezzo
from toys import Weight, backward, loss_of, mlp, prepared, relative_error, seeded, step

pytestmark = pytest.mark.usefixtures("device")
levels = pytest.mark.parametrize("level", ["O1", "O2"])


def change_by(loop, optimizer_type=torch.optim.SGD, **settings):
    """What three rounds of `loop` do to the weights. Without settings, at O0."""
    model, optimizer = prepared(mlp(), optimizer_type, **settings or {"opt_level": "O0"})
    for _ in range(3):
        loop(model, optimizer)
        optimizer.zero_grad()
    pairs = zip(mezzo.fp32_state_dict(model).values(), mlp().parameters(), strict=True)
    return torch.cat([(now - start).flatten() for now, start in pairs])


def assert_as_in_fp32(loop, level, **options):
    actual = change_by(loop, opt_level=level, dtype="fp16", loss_scale=1024, **options)
    assert relative_error(actual, change_by(loop, **options)) < 0.01


def assigning(edit):
    def clip(weights):
        for weight in weights:
            weight.grad = edit(weight.grad).to(weight.grad.dtype)

    return clip


CLIPS = {
    "norm": lambda weights: clip_grad_norm_(weights, 0.1),
    "largest": lambda weights: clip_grad_norm_(weights, 0.01, "inf", foreach=False),
    "some": lambda weights: clip_grad_norm_(weights[:2], 0.1),
    "value": lambda weights: clip_grad_value_(weights, 0.01),
    "clamp": lambda weights: [weight.grad.data.clamp_(-0.01, 0.01) for weight in weights],
    "new": assigning(lambda g: g.clamp(-0.01, 0.01)),
    "nan_to_num": assigning(lambda g: g.nan_to_num().clamp(-0.01, 0.01)),
    "each side": assigning(lambda g: g.clamp(min=-0.01).clamp(max=0.01)),
    "a copy": assigning(lambda g: g.float().clone().clamp_(-0.01, 0.01)),
    "the size": assigning(lambda g: g.abs().clamp(max=0.01) * g.sign()),
    "a selection": assigning(lambda g: torch.where(g == 0, 0, g).clamp(-0.01, 0.01)),
    "and a later write": lambda weights: [
        clip_grad_norm_(weights, 0.1),
        [weight.grad.nan_to_num_(torch.nan, torch.inf).data.div_(2) for weight in weights],
    ],
    "decay": lambda weights: [weight.grad.data.add_(weight, alpha=0.5) for weight in weights],
}


@levels
@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
def test_clipping_the_models_parameters_clips_true_gradients(clip, level):
    def loop(model, optimizer):
        backward(loss_of(model), optimizer)
        clip(list(model.parameters()))
        optimizer.step()

    assert_as_in_fp32(loop, level)


@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
def test_such_clipping_cannot_hide_an_overflow(clip):
    model, optimizer = prepared(Weight(torch.ones(2, 2)), dtype="fp16")
    backward(model() * 4, optimizer)
    clip(list(model.parameters()))
    optimizer.step()
    assert mezzo.stats(optimizer).skipped


def test_the_norm_of_a_scaled_gradient_gets_one_warning():
    model, optimizer = prepared(mlp(), dtype="fp16", loss_scale=1024)
    backward(loss_of(model), optimizer)
    mezzo.master_params(optimizer)[0].grad.norm()
    with pytest.warns(UserWarning, match=r"1024 times too large.*master_params"):
        model[0].weight.grad.norm()
    model[0].bias.grad.norm()


@pytest.mark.parametrize(
    "read",
    [
        lambda g: g.float().norm(),
        lambda g: (g / 4).clamp(-1, 1),
        lambda g: g.clone().div_(4).clamp(-1, 1),
    ],
    ids=["norm of a copy", "quotient", "quotient in place"],
)
def test_so_does_what_may_or_may_not_know_of_the_scale(read):
    model, optimizer = prepared(mlp(), dtype="fp16", loss_scale=1024)
    backward(loss_of(model), optimizer)
    gradient = model[0].weight.grad
    with pytest.warns(UserWarning, match=r"1024 times too large.*master_params"):
        actual = read(gradient)
    assert actual.tolist() == read(torch.tensor(gradient.tolist(), dtype=gradient.dtype)).tolist()


@pytest.mark.parametrize("unscale", [lambda g: g.float() / 1024, lambda g: g * 2**-10])
def test_a_copy_that_is_unscaled_by_hand_is_a_true_gradient(unscale):
    model, optimizer = prepared(Weight(torch.ones(2, 2)), dtype="fp16", loss_scale=1024)
    backward(model().sum(), optimizer)
    true = unscale(next(model.parameters()).grad)
    assert true.clamp(max=true.max().item() / 2).max() == true.max() / 2


@levels
def test_a_gradient_that_was_replaced_and_then_unscaled_is_a_true_one(level):
    def loop(model, optimizer):
        backward(loss_of(model), optimizer)
        assigning(torch.nan_to_num)(model.parameters())
        clip_grad_value_(mezzo.master_params(optimizer), 0.01)
        optimizer.step()

    assert_as_in_fp32(loop, level)


def test_a_backward_hook_on_a_module_gets_one_warning():
    model, optimizer = prepared(mlp(), dtype="fp16", loss_scale=1024)
    model[3].register_full_backward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match=r"backward hook.*loss scale.*use bf16"):
        step(loss_of(model), optimizer)
    step(loss_of(model), optimizer)


@levels
@pytest.mark.parametrize("clears", ["model", "optimizer", "in place"])
def test_gradients_that_are_copied_combined_and_put_back_keep_their_scale(clears, level):
    def loop(model, optimizer):
        parts = []
        for seed in (0, 1):
            backward(loss_of(model, seed), optimizer)
            parts.append([weight.grad.clone() for weight in model.parameters()])
            (model if clears == "model" else optimizer).zero_grad(clears != "in place")
        for weight, first, second in zip(model.parameters(), *parts, strict=True):
            weight.grad = first - second / 2
        optimizer.step()

    assert_as_in_fp32(loop, level)


@levels
@pytest.mark.parametrize("source", ["mezzo.grad", "elsewhere"])
def test_true_gradients_that_follow_discarded_ones_are_not_unscaled(level, source):
    def loop(model, optimizer):
        backward(loss_of(model), optimizer)
        assert model[0].weight.grad is not None
        optimizer.zero_grad()
        weights = list(model.parameters())
        slopes = [seeded(*weight.shape) / 10 for weight in weights]
        if source == "mezzo.grad":
            slopes = mezzo.grad(loss_of(model), weights, optimizer)
        for weight, slope in zip(weights, slopes, strict=True):
            weight.grad = slope.to(weight.dtype)
        optimizer.step()

    assert_as_in_fp32(loop, level)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("settings", [{"dtype": "bf16"}, {"dtype": "fp16", "loss_scale": 8}])
@pytest.mark.not_simulated
def test_a_grad_scaler_that_is_left_in_changes_nothing(fused, settings, device):
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler(device, init_scale=64)
        backward(scaler.scale(loss_of(model)), optimizer)
        scaler.step(optimizer)

    def sgd(weights, lr):
        return torch.optim.SGD(weights, lr, fused=fused)

    expected = change_by(lambda model, optimizer: step(loss_of(model), optimizer))
    assert relative_error(change_by(loop, sgd, opt_level="O1", **settings), expected) < 0.03


def stepping_from_hooks(**settings):
    model = mlp()
    optimizers = {weight: torch.optim.SGD([weight], 0.01) for weight in model.parameters()}
    mezzo.initialize(model, list(optimizers.values()), **settings)
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(
            lambda weight: optimizers[weight].step() or optimizers[weight].zero_grad()
        )
    return model, list(optimizers.values())


@levels
def test_each_weight_may_take_its_step_from_a_hook(level):
    model, optimizers = stepping_from_hooks(opt_level=level, dtype="fp16", loss_scale=1024)
    for _ in range(3):
        backward(loss_of(model), optimizers)
    pairs = zip(mezzo.fp32_state_dict(model).values(), mlp().parameters(), strict=True)
    actual = torch.cat([(now - start).flatten() for now, start in pairs])
    expected = change_by(lambda model, optimizer: step(loss_of(model), optimizer))
    assert relative_error(actual, expected) < 0.01


def test_the_steps_of_one_pass_lower_the_scale_once():
    model, optimizers = stepping_from_hooks(dtype="fp16")
    backward(loss_of(model) * 1e6, optimizers)
    assert mezzo.stats(optimizers[0]).loss_scale == 2**15


@pytest.mark.parametrize("kind", ["layer", "thawed", "parameter", "tensor"])
def test_an_optimizer_that_was_not_initialized_is_kept_from_scaled_gradients(kind):
    model, temperature = mlp(), torch.ones((), requires_grad=True)
    temperature = nn.Parameter(temperature) if kind == "parameter" else temperature
    model[3].requires_grad_(kind != "thawed")
    optimizer = torch.optim.SGD(model[0].parameters())
    mezzo.initialize(model, optimizer, dtype="fp16", loss_scale=1024)
    for _ in range(4):
        step(loss_of(model) * temperature, optimizer)
    in_model = kind in {"layer", "thawed"}
    other = torch.optim.SGD(model[3].requires_grad_().parameters() if in_model else [temperature])
    other.zero_grad()
    backward(loss_of(model) * temperature, optimizer)
    with pytest.raises(RuntimeError, match=r"scaled by 1024.*Pass it to mezzo.initialize"):
        other.step()
    for weight in other.param_groups[0]["params"]:
        weight.grad.data.div_(1024)
    with pytest.warns(UserWarning, match="scaled by 1024"):
        other.step()
    other.zero_grad()
    (loss_of(model) * temperature).backward()
    other.step()


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups[0]["params"], {})
        self.inner = inner

    def step(self):
        self.inner.step()


@levels
def test_a_wrapper_around_an_initialized_optimizer_is_no_outsider(level):
    def loop(model, optimizer):
        backward(loss_of(model), optimizer)
        Wrapper(optimizer).step()

    assert_as_in_fp32(loop, level)


class Sam(torch.optim.Optimizer):
    """Uses the gradients that it finds, and only then calls the closure."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self, closure):
        weights = self.param_groups[0]["params"]
        norm = nn.utils.get_total_norm([weight.grad for weight in weights])
        shifts = [weight.grad * 0.5 / norm for weight in weights]
        torch._foreach_add_(weights, shifts)
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for weight, shift in zip(weights, shifts, strict=True):
            weight.sub_(shift + weight.grad * self.defaults["lr"])


@levels
def test_an_optimizer_may_move_the_weights_before_it_calls_its_closure(level):
    plain = mlp()
    optimizer = Sam(plain.parameters(), 1e-2)
    for _ in range(3):
        loss_of(plain).backward()
        optimizer.step(lambda: loss_of(plain).backward())
        optimizer.zero_grad()

    def loop(model, optimizer):
        backward(loss_of(model), optimizer)
        optimizer.step(lambda: backward(loss_of(model), optimizer))

    actual = change_by(loop, Sam, opt_level=level, dtype="fp16", loss_scale=1024)
    pairs = zip(plain.parameters(), mlp().parameters(), strict=True)
    assert relative_error(actual, torch.cat([(a - b).flatten() for a, b in pairs])) < 0.01


@pytest.mark.parametrize("grad_mode", [False, True])
def test_a_mask_that_a_pass_has_filled_outlasts_a_skipped_step(grad_mode):
    def forward(weight):
        model.mask[2:] = -torch.inf
        return weight.sum()

    model = Weight(torch.ones(2, 2), forward)
    model.register_buffer("mask", torch.zeros(4))
    model, optimizer = prepared(model, dtype="fp16")
    with torch.set_grad_enabled(grad_mode):
        model()
    step(model.weight.sum() * 4, optimizer)
    assert mezzo.stats(optimizer).skipped
    assert model.mask.tolist() == [0, 0, -torch.inf, -torch.inf]


@pytest.mark.parametrize("teacher", ["copy", "same", "apart"])
def test_an_overflow_under_no_grad_leaves_no_nan_in_a_batch_norm(teacher):
    student = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    other = student if teacher == "same" else copy.deepcopy(student).requires_grad_(False)
    plain = copy.deepcopy(other)
    optimizer = torch.optim.SGD(student.parameters())
    mezzo.initialize([student, *[other] * (teacher == "copy")], optimizer, dtype="fp16")
    mezzo.initialize(other, dtype="fp16")
    with torch.no_grad():
        for each in (plain, other):
            each(seeded(8, 4))
        target = other(seeded(8, 4) * 1e6)
    step(F.mse_loss(student(seeded(8, 4)), target), optimizer)
    assert mezzo.stats(optimizer).skipped
    assert relative_error(other[1].running_var, plain[1].running_var) < 1e-3


def test_direct_calls_of_many_layers_look_at_the_optimizer_once(monkeypatch):
    model, optimizer = prepared(nn.Sequential(*(nn.Linear(2, 2) for _ in range(20))))
    looks = []

    class Groups(list):
        def __iter__(self):
            looks.append(None)
            return super().__iter__()

    optimizer.param_groups = Groups(optimizer.param_groups)
    x = torch.ones(2)
    for layer in model:
        x = layer(x)
    assert len(looks) == 1
