"""Under a loss scale, a hook sees and changes the gradients that it would in fp32."""

import threading
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mezzo
from beside_fp32 import Formula
from toys import backward, loss_of, mlp, prepared, relative_error, seeded, step

pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.filterwarnings("ignore:a module has a backward hook"),
]

BOUND = 1e-3


def clipped(gradient):
    return gradient.clamp(-BOUND, BOUND)


def hooked(tensor, hook=clipped):
    if tensor.requires_grad:
        tensor.register_hook(hook)
    return tensor


def in_place(gradient):
    gradient.data.clamp_(-BOUND, BOUND)


def with_a_pass_of_its_own(net, x):
    """The hook's gradients are too small for fp16, unless its pass has a scale too."""
    inner = hooked(x.detach().requires_grad_(), lambda gradient: gradient.clamp(-1e-9, 1e-9))
    outer = net.layer(inner)

    def solve(gradient):
        return torch.autograd.grad(outer, inner, gradient * 1e-6)[0] * 1e6

    return hooked(x.clone(), solve)


def with_a_backward_of_its_own(net, x):
    outer = net.layer(x.detach())
    return hooked(x.clone(), lambda gradient: outer.backward(gradient))


def on_the_node(register, hook):
    def place(net, x):
        result = net.layer(x).tanh()
        getattr(result.grad_fn, register)(hook)
        return result

    return place


def in_a_function(edit):
    class Edits(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return edit(gradient)

    return lambda net, x: Edits.apply(net.layer(x))


def in_a_checkpoint(place):
    return lambda net, x: checkpoint(place, net, x, use_reentrant=True)


PLACES = {
    "node": on_the_node("register_hook", lambda inputs, _: (clipped(inputs[0]),)),
    "before the node": on_the_node("register_prehook", lambda outputs: (clipped(outputs[0]),)),
    "function": in_a_function(clipped),
    "function in place": in_a_function(lambda gradient: gradient.neg().clamp_(-BOUND, BOUND)),
    "function in a checkpoint": in_a_checkpoint(in_a_function(clipped)),
    "guided function": in_a_function(lambda gradient: (gradient * 2).clamp(min=0)),
    "function with a weight": lambda net, x: in_a_function(
        lambda gradient: (gradient.float() @ net.layer.weight).to(gradient.dtype)
    )(net, x),
    "linear function": in_a_function(lambda gradient: gradient * torch.tensor(7.0).clamp(max=2)),
    "activation": lambda net, x: hooked(net.layer(x)),
    "in place": lambda net, x: hooked(net.layer(x), in_place).tanh(),
    "checkpoint": lambda net, x: checkpoint(lambda h: hooked(net.layer(h)), x, use_reentrant=False),
    "reentrant": lambda net, x: checkpoint(lambda h: hooked(net.layer(h)), x, use_reentrant=True),
    "own grad": with_a_pass_of_its_own,
    "own backward": with_a_backward_of_its_own,
}


def assert_gradients_as_in_fp32(make, scale):
    def gradients(settings):
        torch.manual_seed(0)
        model = make()
        optimizer = torch.optim.SGD(model.parameters())
        if settings:
            mezzo.initialize(model, optimizer, **settings)
        loss = model(seeded(32, 16)).square().mean()
        backward(loss, optimizer) if settings else loss.backward()
        weights = mezzo.master_params(optimizer) if settings else model.parameters()
        return [weight.grad for weight in weights if weight.grad is not None]

    for pair in zip(gradients({"dtype": "fp16", "loss_scale": scale}), gradients({}), strict=True):
        assert relative_error(*pair) < 0.01


@pytest.mark.parametrize("place", PLACES)
def test_a_hook_on_an_activation_gets_the_true_gradient(place):
    def forward(net, x):
        return PLACES[place](net, net.first(x))

    assert_gradients_as_in_fp32(lambda: Formula(forward, first=nn.Linear(16, 16)), scale=2**16)


MINDING = {
    "norm": lambda g: g / g.norm(),
    "product": lambda g: clipped(g * 0.5),
    "sign": torch.sign,
    "tanh": torch.tanh,
    "minimum": lambda g: g.minimum(torch.tensor(BOUND)),
    "comparison": lambda g: g.where(g.abs() > BOUND, 0),
    "largest": lambda g: g / g.abs().max(),
    "deviation": lambda g: g / g.std(),
}


@pytest.mark.parametrize("edit", MINDING.values(), ids=MINDING)
def test_a_function_that_may_mind_the_scale_gets_a_warning(edit):
    model, optimizer = prepared(Formula(in_a_function(edit)), dtype="fp16", loss_scale=1024)
    with pytest.warns(UserWarning, match="1024 times too large. Do that in a hook"):
        backward(model(seeded(2, 16)).mean(), optimizer)


def test_so_does_one_that_clamps_a_product_with_a_weight():
    model = Formula(lambda net, x: in_a_function(lambda g: clipped(g @ net.layer.weight))(net, x))
    model, optimizer = prepared(model, dtype="fp16", loss_scale=1024)
    with pytest.warns(UserWarning, match="may be 1024 times too large"):
        backward(model(seeded(2, 16)).mean(), optimizer)


def test_so_does_one_whose_clamp_is_differentiated_again():
    model, optimizer = prepared(Formula(in_a_function(clipped)), dtype="fp16", loss_scale=1024)
    x = seeded(2, 16).requires_grad_()
    with pytest.warns(UserWarning, match="1024 times too large"):
        mezzo.grad(model(x).square().mean(), x, optimizer, create_graph=True)


def test_so_does_one_that_returns_a_constant_gradient():
    class AddsLoss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, loss):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient, torch.ones((), device=gradient.device)

    model, optimizer = prepared(nn.Linear(16, 2), dtype="fp16", loss_scale=1024)
    output = model(seeded(2, 16))
    with pytest.warns(UserWarning, match="AddsLoss.backward returns a gradient of 1"):
        backward(AddsLoss.apply(output, output.var()).mean(), optimizer)


def test_a_custom_ops_backward_clips_the_true_gradient():
    op = torch.library.custom_op(
        "hooks::clips", lambda x: x.clone(), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_autograd(lambda _, gradient: clipped(gradient))

    def make():
        return Formula(lambda net, x: op(net.layer(x)))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "hooks::clips is in no list")
        assert_gradients_as_in_fp32(make, scale=1024)


@pytest.mark.parametrize(
    "clip",
    [
        lambda w: w.grad.clamp_(-BOUND, BOUND),
        lambda w: w.grad.copy_(clipped(w.grad.float())),
        lambda w: w.grad.data.add_(w.data, alpha=0.1),
        lambda w: nn.utils.clip_grad_norm_(w, BOUND),
    ],
)
def test_a_hook_after_accumulation_clips_the_true_gradient(clip):
    def hook(weight):
        clip(weight)

    def make():
        model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 4))  # The norm's weight is fp32.
        for layer in model:
            layer.weight.register_post_accumulate_grad_hook(hook)
        return model

    assert_gradients_as_in_fp32(make, scale=1024)


def test_a_retained_gradient_is_known_to_be_scaled():
    model, optimizer = prepared(nn.Linear(16, 2), dtype="fp16", loss_scale=1024)
    output = model(seeded(2, 16))
    output.retain_grad()
    backward(output.sum() * 3, optimizer)
    assert output.grad.clamp(max=2).eq(2 * 1024).all()
    with pytest.warns(UserWarning, match="1024 times too large"):
        output.grad.norm()


MODULE_HOOKS = {
    "register_full_backward_hook": lambda _, inputs, outputs: (clipped(outputs[0]) + inputs[0],),
    "register_full_backward_pre_hook": lambda _, outputs: (clipped(outputs[0]),),
    "register_backward_hook": lambda _, inputs, outputs: (clipped(inputs[0]),),
}


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("register", MODULE_HOOKS)
def test_so_does_a_hook_on_a_module(register):
    def make():
        model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2))
        getattr(model[1], register)(MODULE_HOOKS[register])
        return model

    assert_gradients_as_in_fp32(make, scale=1024)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_so_does_a_weights_hook_under_mezzo_grad(level, when):
    model, plain = mlp(), mlp()
    for each in (plain, model) if when == "before" else (plain,):
        hooked(each[0].weight)
    model, optimizer = prepared(model, opt_level=level, dtype="fp16", loss_scale=1024)
    loss = loss_of(model)
    if when == "after":
        hooked(model[0].weight)
    (expected,) = torch.autograd.grad(loss_of(plain), plain[0].weight)
    assert relative_error(mezzo.grad(loss, model[0].weight, optimizer)[0], expected) < 0.01


def test_a_hook_on_an_activation_cannot_hide_an_overflow():
    model, optimizer = prepared(Formula(PLACES["activation"]), dtype="fp16")
    step(model(seeded(2, 16)).sum() * 4, optimizer)
    assert mezzo.stats(optimizer).skipped


def slope_seen_without_mezzo():
    seen = []
    hooked(torch.ones(1, requires_grad=True) * 2, seen.append).mul(3).sum().backward()
    return seen[0].item()


@pytest.mark.parametrize("fails", [False, True])
def test_a_later_pass_without_a_scale_is_left_alone(fails):
    model, optimizer = prepared(mlp(), dtype="fp16", loss_scale=1024)
    loss = loss_of(model)
    if fails:
        with pytest.raises(ZeroDivisionError):
            backward(hooked(loss, lambda _: 1 / 0), optimizer)
    else:
        backward(loss, optimizer)
    assert slope_seen_without_mezzo() == 3


@pytest.mark.only_on("cpu")
def test_so_is_one_on_another_thread():
    model, optimizer = prepared(mlp(), dtype="fp16", loss_scale=1024)
    seen = []

    def meanwhile(_):
        thread = threading.Thread(target=lambda: seen.append(slope_seen_without_mezzo()))
        thread.start()
        thread.join()

    backward(hooked(loss_of(model), meanwhile), optimizer)
    assert seen == [3]
