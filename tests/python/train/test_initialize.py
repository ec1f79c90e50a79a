"""What `initialize` does to a model."""

import collections
import dataclasses
import gc
import inspect
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mezzo
from toys import Weight, assert_identical, loss_of, mlp, prepared, relative_error, snapshot, train

pytestmark = pytest.mark.usefixtures("device")

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


def types_of(model):
    return [weight.dtype for weight in model.parameters()]


def output_types(*modules):
    """A list that fills with the type of each one's output, before any cast at the exit."""
    seen = []
    for module in modules:
        module.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    return seen


@pytest.mark.parametrize(
    ("opt_level", "narrow_weights", "narrow_ops"),
    [("O0", False, False), ("O1", False, True), ("O2", True, True), ("o3", True, True)],
)
def test_each_level_has_its_weights_and_ops(opt_level, narrow_weights, narrow_ops, dtype):
    model = mlp()
    weights = list(model.parameters())
    assert mezzo.initialize(model, opt_level=opt_level, dtype=dtype) is model
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    linear = dtype if narrow_weights else FP32
    assert types_of(model) == [linear, linear, FP32, FP32, linear, linear]
    seen = output_types(*model)
    assert model(torch.ones(8)).dtype == FP32
    assert seen == [dtype if narrow_ops else FP32] * 4


def test_o0_trains_like_plain_pytorch():
    plain = mlp()
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-2)
    for seed in range(5):
        loss_of(plain, seed).backward()
        optimizer.step()
        optimizer.zero_grad()
    model, optimizer = prepared(mlp(), opt_level="O0", dtype="fp16")
    train(model, optimizer, range(5))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert mezzo.stats(optimizer).loss_scale == 1


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1), st.booleans())
def test_bf16_masters_are_exact_for_any_float(values, dense):
    values = torch.tensor(values)
    model = mezzo.initialize(Weight(values.clone()))
    if not dense:  # No kernel reads this one, so the masters go through ATen's ops.
        model.weight.data = torch.zeros(2 * len(values), dtype=BF16)[::2]
        model.load_state_dict({"weight": values})
    assert_identical(
        mezzo.fp32_state_dict(model)["weight"].view(torch.int32), values.view(torch.int32)
    )


@pytest.mark.parametrize("assign", [False, True])
def test_an_fp32_checkpoint_loads_afterwards_without_loss(assign, dtype):
    model = mezzo.initialize(mlp(seed=1), dtype=dtype)
    stored = mlp(seed=2).state_dict()
    model.load_state_dict(stored, assign=assign)
    assert model[0].weight.dtype == dtype
    assert_identical(mezzo.fp32_state_dict(model), stored)
    assert_identical(stored, mlp(seed=2).state_dict())


def test_a_16_bit_checkpoint_leaves_nothing_of_the_old_masters(dtype):
    model = mezzo.initialize(Weight(torch.randn(100)), dtype=dtype)
    model.load_state_dict({"weight": torch.full((100,), 9, dtype=dtype)})
    assert mezzo.fp32_state_dict(model)["weight"].tolist() == [9] * 100


def test_state_dict_is_a_view_and_fp32_state_dict_is_a_copy():
    model, optimizer = prepared(mlp())
    view, copy = model.state_dict(), mezzo.fp32_state_dict(model)
    train(model, optimizer, range(2))
    assert_identical(view, model.state_dict())
    assert_identical(copy, mlp().state_dict())


def test_buffers_and_weights_of_other_types_are_untouched():
    model = nn.BatchNorm1d(2)
    model.register_buffer("table", torch.ones(1))
    model.codes = nn.Parameter(torch.ones(1, dtype=torch.int8), requires_grad=False)
    model.precise = nn.Parameter(torch.ones(1, dtype=torch.float64))
    before = {name: value.dtype for name, value in model.state_dict().items()}
    mezzo.initialize(model)
    assert {name: value.dtype for name, value in model.state_dict().items()} == before


@pytest.mark.parametrize(("opt_level", "trained"), [("O1", FP32), ("O2", BF16)])
@pytest.mark.parametrize("arriving", [BF16, FP16])
def test_weights_that_have_16_bits_already_are_accepted(opt_level, trained, arriving):
    model = mlp().to(arriving)
    model[0].requires_grad_(False)
    expected = model[3].weight.float()
    model, optimizer = prepared(model, opt_level=opt_level)
    assert model[0].weight.element_size() == 2
    assert model[3].weight.dtype == trained
    assert_identical(mezzo.fp32_state_dict(model)["3.weight"], expected)
    before = loss_of(model)
    train(model, optimizer, [0] * 20)
    assert loss_of(model) < before / 2


def test_a_scope_rule_keeps_a_modules_weights_and_ops_in_fp32(tmp_path):
    path = tmp_path / "policy.toml"
    mezzo.Policy(rules=[{"scope": "3", "class": "fp32"}]).save(path)
    model = mezzo.initialize(mlp(), policy=path, output_dtype=None)
    assert types_of(model) == [BF16, BF16, FP32, FP32, FP32, FP32]
    assert model(torch.ones(8)).dtype == model[3](torch.ones(16)).dtype == FP32
    assert model[0](torch.ones(8)).dtype == model[0].forward(torch.ones(8)).dtype == BF16


def test_an_enclosing_autocast_does_not_replace_the_policy_but_an_fp32_region_does(device):
    model = mezzo.initialize(mlp(), dtype="bf16")
    seen = output_types(model[0])
    for region in (torch.autocast(device, FP16), mezzo.autocast("fp16"), mezzo.fp32()):
        with region:
            model(torch.ones(8))
    assert seen == [BF16, BF16, FP32]


def test_casts_that_are_turned_off_stay_off_in_submodules(device):
    def forward(weight, x):
        with torch.autocast(device, enabled=False):
            return model.inner(x)

    model = Weight(torch.ones(1), forward)
    model.inner = nn.Linear(2, 2)
    mezzo.initialize(model, opt_level="O1", output_dtype=None)
    assert model(torch.ones(2)).dtype == FP32


def test_a_model_inside_another_keeps_its_own_type():
    teacher = mezzo.initialize(mlp(), dtype="fp16")
    student = mezzo.initialize(Weight(torch.ones(4, 4), lambda weight, x: teacher(x) @ weight))
    seen = output_types(teacher)
    assert student(torch.ones(8)).dtype == FP32
    assert seen == [FP16]


Pair = collections.namedtuple("Pair", ["logits", "cache"])


@dataclasses.dataclass(frozen=True)
class Record:
    logits: torch.Tensor
    past_key_values: tuple


def test_outputs_are_cast_in_any_container_but_caches_are_not():
    def forward(w):
        return {"list": [w, w.long(), "text"], "pair": Pair(w, w), "record": Record(w, (w,))}

    output = mezzo.initialize(Weight(torch.ones(1), forward))()
    assert [item.dtype for item in output["list"][:2]] == [FP32, torch.long]
    assert (output["pair"].logits.dtype, output["pair"].cache.dtype) == (FP32, BF16)
    assert (output["record"].logits.dtype, output["record"].past_key_values[0].dtype) == (
        FP32,
        BF16,
    )


def test_packed_sequences_pass_through():
    packed = nn.utils.rnn.pack_padded_sequence(torch.randn(3, 2, 2), torch.tensor([3, 1]).cpu())
    model = nn.GRU(2, 4)
    expected = model(packed)[0].data
    assert relative_error(mezzo.initialize(model)(packed)[0].data, expected) < 0.02


def test_optimizers_may_come_in_a_second_call(dtype):
    settings = {"dtype": dtype, "loss_scale": 8, "max_grad_norm": 0.01}
    at_once = prepared(mlp(), **settings)
    later = prepared(mezzo.initialize(mlp(), **settings), dtype=dtype)
    train(*at_once, range(3))
    train(*later, range(3))
    assert_identical(snapshot(*later), snapshot(*at_once))


def test_the_same_call_twice_is_harmless():
    once, twice = prepared(mlp()), mezzo.initialize(*prepared(mlp()))
    train(*once, range(3))
    train(*twice, range(3))
    assert_identical(snapshot(*twice), snapshot(*once))


def test_lists_come_back_as_lists():
    models = [mlp(), mlp()]
    optimizers = [torch.optim.SGD(model.parameters()) for model in models]
    assert mezzo.initialize(models, optimizers) == (models, optimizers)


def test_ctrl_c_in_forward_leaves_no_region_on():
    def interrupt(weight):
        raise KeyboardInterrupt

    model = mezzo.initialize(nn.ModuleList([Weight(torch.ones(1), interrupt)]))
    with pytest.raises(KeyboardInterrupt):
        model[0]()
    assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == FP32


def test_forward_keeps_its_signature():
    assert list(inspect.signature(mezzo.initialize(nn.LSTM(1, 1)).forward).parameters) == [
        "input",
        "hx",
    ]


def test_model_and_optimizer_are_freed_without_the_garbage_collector():
    train(*prepared(mlp()), range(1))  # torch's first optimizer imports more, and keeps the stack.
    gc.disable()
    try:
        model, optimizer = prepared(mlp(), dtype="fp16")
        train(model, optimizer, range(1))
        references = [weakref.ref(item) for item in (model, optimizer, model[0].weight)]
        del model, optimizer
        # Autograd's thread for a GPU may hold the last pass until it takes up the next.
        torch.ones((), requires_grad=True).exp().backward()
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_a_change_of_memory_format_keeps_the_masters(dtype):
    def run(change):
        torch.manual_seed(0)
        model = Weight(torch.randn(4, 3, 2, 2), lambda weight: (weight * slope).sum())
        slope = torch.randn(4, 3, 2, 2)
        model, optimizer = prepared(model, dtype=dtype, loss_scale=1)
        for count in range(4):
            if change and count == 2:
                model.to(memory_format=torch.channels_last)
            with mezzo.scale_loss(model(), optimizer) as scaled:
                scaled.backward()
            optimizer.step()
        return mezzo.fp32_state_dict(model)

    assert_identical(run(change=True), run(change=False))


def test_a_layer_with_casts_turned_off_takes_fp32_inputs_at_o2_too(device):
    def forward(weight, x):
        with torch.autocast(device, enabled=False):
            return model.inner(x)

    model = Weight(torch.ones(1), forward)
    model.inner = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.inner.weight)
    assert mezzo.initialize(model)(torch.tensor([1001.5])).item() == 1001.5


def test_the_hooks_of_the_outermost_module_run_in_the_region():
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda module, args, output: output + args[0] @ module.weight)
    x = torch.randn(3, 4)
    expected = layer(x)
    assert relative_error(mezzo.initialize(layer)(x), expected) < 0.01


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_that_is_added_later_runs_on_an_inner_module(kind, is_global):
    model, x = mezzo.initialize(mlp()), torch.randn(5, 8, requires_grad=True)
    model(x)
    owner, prefix = (nn.modules.module, "register_module") if is_global else (model[0], "register")
    seen = []
    with getattr(owner, f"{prefix}_{kind}_hook")(lambda module, *rest: seen.append(module)):
        model(x).sum().backward()
    assert seen.count(model[0]) == 1


@pytest.mark.parametrize("name", ["forward", "_call_impl"])
def test_a_wrapper_that_is_added_later_runs_on_an_inner_module(name, monkeypatch):
    model, seen = mezzo.initialize(mlp()), []
    owner = model[0] if name == "forward" else nn.Linear
    inner = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: seen.append(name) or inner(*args))
    model(torch.randn(5, 8))
    assert name in seen


def test_at_o0_autocast_is_off(device):
    model = Weight(torch.ones(1), lambda weight: torch.is_autocast_enabled(device))
    with torch.autocast(device):
        assert not mezzo.initialize(model, opt_level="O0")()


def test_loading_under_inference_mode_leaves_the_model_trainable(dtype):
    model, optimizer = prepared(mlp(), torch.optim.RMSprop, 1e-3, dtype=dtype, loss_scale=8)
    with torch.inference_mode():
        model.load_state_dict(mezzo.initialize(mlp(seed=1), dtype=dtype).state_dict())
    before = loss_of(model)
    train(model, optimizer, [0] * 3)
    assert loss_of(model) < before
