"""`torch.autocast` under `mezzo.amp.install`, and the names alone."""

import copy
import dataclasses
import pickle
import threading
import traceback
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mezzo
from apart import apart, join_one_rank
from mezzo import amp

pytestmark = pytest.mark.usefixtures("device")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # torch 2.16 has dropped it.
WIDE_HEAD = mezzo.Policy(rules=[{"scope": "head", "class": "fp32"}])


class Net(nn.Module):
    def __init__(self, device, recomputes=None):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8, device=device), nn.Linear(8, 8, device=device)
        self.recomputes = recomputes

    def forward(self, x):
        if self.recomputes is None:
            return self.head(self.body(x)), self.body(x).dtype
        return checkpoint(self.head, self.body(x), use_reentrant=self.recomputes), None


def types_in(model, x):
    output, inner = model(x)
    return inner, output.dtype


def product(device):
    return torch.mm(*torch.ones(2, 1, 1, device=device)).dtype


@apart
def test_each_spelling_follows_the_policy(device):
    model, x = Net(device), torch.ones(2, 8, device=device)
    early = torch.autocast(device, FP16)
    amp.install(WIDE_HEAD)
    with pytest.warns(FutureWarning):
        old = getattr(torch, device).amp.autocast(dtype=FP16)
    blocks = early, old, torch.amp.autocast(device, FP16), amp.autocast(device, FP16)
    for block in blocks:
        with block, block:
            assert types_in(model, x) == (FP16, FP32)
            assert (torch.is_autocast_enabled(device), product(device)) == (True, FP16)
        assert block(types_in)(model, x) == (FP16, FP32)
        assert types_in(model, x) == (FP32, FP32)


@pytest.mark.parametrize("installs", [True, False])
@apart
def test_blocks_nest_and_choose_their_device_and_type_as_torchs_do(device, installs):
    def types_under(autocast):
        found = []

        def look():
            found.append([(product(d), torch.get_autocast_dtype(d)) for d in ("cpu", device)])

        with autocast(device):
            look()
            with autocast(device, enabled=False):
                look()
                with autocast(device, BF16), autocast("cpu", FP16):
                    look()
                look()
            thread = threading.Thread(target=look)
            thread.start()
            thread.join()
            with pytest.raises(ZeroDivisionError), autocast(device, FP16):
                found.append(1 / 0)
            look()
        look()
        return found

    expected = types_under(torch.autocast)
    if installs:
        amp.install()
    assert types_under(torch.autocast if installs else amp.autocast) == expected


@pytest.mark.parametrize("installs", [True, False])
@apart
def test_a_sum_that_torch_rounds_at_each_term_is_right(device, installs):
    if installs:
        amp.install()
    autocast = torch.autocast if installs else amp.autocast
    ones = torch.ones(1000, dtype=BF16, device=device)
    with autocast(device, BF16):
        total = ones.new_zeros(2, 1).index_put((ones.long(),), ones[:, None], accumulate=True)
        halves = ones.float() / 2
        assert F.binary_cross_entropy(halves.bfloat16(), halves).item() == pytest.approx(0.693147)
    assert total[1].item() == 1000


@pytest.mark.parametrize("installs", [True, False])
@apart
def test_custom_functions_cast_as_their_decorators_say(device, installs):
    names = torch.amp if installs else amp
    seen = []

    def function(cast_inputs):
        class Function(torch.autograd.Function):
            @staticmethod
            @names.custom_fwd(device_type=device, cast_inputs=cast_inputs)
            def forward(ctx, x):
                seen.append((x.dtype, product(device)))
                return x * 2

            @staticmethod
            @names.custom_bwd(device_type=device)
            def backward(ctx, gradient):
                seen.append((mezzo._extension.native.current_region() is not None, product(device)))
                return gradient * 2

        return Function.apply

    if installs:
        amp.install()
    for cast_inputs in (None, FP32):
        x = torch.ones(1, dtype=BF16, device=device, requires_grad=True)
        with names.autocast(device, BF16):
            y = function(cast_inputs)(x)
        y.backward()
    assert seen == [(BF16, BF16), (True, BF16), (FP32, FP32), (False, FP32)]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("dtype", [None, "bf16", "fp16"])
@apart
def test_a_recomputation_casts_as_the_first_pass_did(device, reentrant, dtype):
    amp.install(WIDE_HEAD, dtype)
    model, x = Net(device), torch.randn(4, 8, device=device)
    optimizer = torch.optim.SGD(model.parameters())

    def gradients(recomputes):
        model.recomputes = recomputes
        optimizer.zero_grad()
        with torch.autocast(device, BF16, enabled=dtype is None):
            output, _ = model(x)
        (output.sum() / 64).backward()
        return [weight.grad for weight in model.parameters()]

    expected = gradients(None)
    for _ in range(2):
        torch.testing.assert_close(gradients(reentrant), expected, rtol=0, atol=0)


@apart
def test_dtype_turns_mixed_precision_on_for_models_until_the_script_does(device):
    model, x = Net(device), torch.ones(2, 8, device=device)
    amp.install(dtype=BF16)
    assert (types_in(model, x), product(device)) == ((BF16, FP32), FP32)
    assert types_in(copy.deepcopy(model).double(), x.double()) == (torch.float64,) * 2
    with torch.autocast(device, FP16):
        assert types_in(model, x) == (BF16, BF16)
    assert types_in(model, x) == (FP32, FP32)


@apart
def test_scopes_start_at_the_whole_model_however_it_is_called(device):
    amp.install(WIDE_HEAD)
    join_one_rank(device)
    x, block = torch.ones(2, 8, device=device), torch.autocast(device, BF16)
    wrapped, by_forward, by_parts = (Net(device) for _ in range(3))
    with block:
        assert types_in(nn.parallel.DistributedDataParallel(wrapped), x) == (BF16, FP32)
        assert (by_parts.body(x).dtype, by_parts.head(x).dtype) == (BF16, FP32)
    by_forward.forward = block(by_forward.forward)
    assert types_in(by_forward, x) == (BF16, FP32)


@dataclasses.dataclass
class Unhashable(nn.Module):
    def __post_init__(self):
        super().__init__()

    def forward(self, x):
        return x


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("dtype", [None, "bf16"])
@apart
def test_odd_modules_run(device, dtype):
    warnings.simplefilter("ignore", DeprecationWarning)
    warnings.simplefilter("ignore", FutureWarning)
    models, x = [nn.Sequential(Unhashable())], torch.randn(2, 8)
    if HAS_TORCHSCRIPT:
        scripted = torch.jit.script(nn.Linear(8, 8))
        models += [scripted, nn.Sequential(scripted, nn.Linear(8, 8))]
    expected = [model(x) for model in models]
    amp.install(dtype=dtype)
    with torch.autocast("cpu", enabled=dtype is None):
        actual = [model(x).float() for model in models]
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02)


@apart
def test_dtype_hands_the_script_the_types_that_it_had(device):
    class Actor(nn.Linear):
        def forward(self, x):
            mean = super().forward(x)
            spread = torch.distributions.Normal(mean, mean.exp())
            return types.SimpleNamespace(policy=torch.distributions.Independent(spread, 1))

    amp.install(dtype="bf16")
    x = torch.ones(2, 8, device=device)
    assert Actor(8, 2, device=device)(x).policy.sample().dtype == FP32
    narrow = nn.Sequential(nn.Linear(8, 8).bfloat16(), nn.LayerNorm(8)).to(device)
    narrow[1].forward = lambda x: x
    assert narrow(x.bfloat16()).dtype == BF16


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@apart
def test_a_graph_follows_the_policy_wherever_its_block_is(device, backend):
    model, x = Net(device), torch.ones(2, 8)
    outside = torch.autocast("cpu")

    def own_block(x):
        with torch.autocast("cpu"):
            return model(x)[0]

    def kept_block(x):
        with outside:
            return model(x)[0]

    def broken(x):
        with torch.autocast("cpu"):
            x = x + 1
            torch._dynamo.graph_break()
            return model(x)[0]

    whole = [torch.compile(f, backend=backend, fullgraph=True) for f in (own_block, kept_block)]
    assert [each(x).dtype for each in whole] == [BF16, BF16]
    amp.install(WIDE_HEAD)
    assert [each(x).dtype for each in whole] == [FP32, FP32]
    assert torch.equal(whole[0](x), own_block(x))
    assert torch.equal(torch.compile(broken, backend=backend)(x), broken(x))
    with outside:
        assert types_in(torch.compile(model, backend=backend, fullgraph=True), x) == (BF16, FP32)
    with torch.compiler.set_stance("fail_on_recompile"):
        whole[0](x).sum().backward()


@pytest.mark.only_on("cpu")
@apart
def test_a_graph_turns_mixed_precision_on_for_its_model(device):
    model, x = Net(device), torch.randn(2, 8)
    amp.install(dtype="fp16")
    optimizer = torch.optim.SGD(model.parameters())

    def loss(model):
        output, inner = model(x)
        assert (inner, output.dtype) == (FP16, FP32)
        return output.sum() / 2**30

    def gradient(function, model):
        optimizer.zero_grad()
        function(model).backward()
        return next(model.parameters()).grad

    options = {"backend": "aot_eager", "fullgraph": True}
    expected = gradient(loss, model)
    assert expected.count_nonzero() == expected.numel()
    assert torch.equal(gradient(torch.compile(loss, **options), model), expected)
    assert torch.equal(gradient(loss, torch.compile(model, **options)), expected)


@pytest.mark.only_on("cpu")
@apart
def test_a_graph_enters_a_block_of_the_names_alone(device):
    def total(ones):
        with amp.autocast("cpu"):
            return ones.new_zeros(2, 1).index_put((ones.long(),), ones[:, None], accumulate=True)

    compiled = torch.compile(total, backend="aot_eager", fullgraph=True)
    assert compiled(torch.ones(1000, dtype=BF16))[1].item() == 1000


@pytest.mark.only_on("cpu")
@apart
def test_what_a_script_saves_or_exports_knows_nothing_of_mezzo(device):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), torch.randn(4, 8)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    amp.install(dtype="bf16")
    scaler.scale(model(x).mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert b"mezzo" not in pickle.dumps((model, optimizer, scaler, optimizer.state_dict()))
    model.eval()
    with mezzo.fp32():
        expected = model(x)
    warnings.simplefilter("ignore", DeprecationWarning)
    warnings.simplefilter("ignore", FutureWarning)
    if HAS_TORCHSCRIPT:
        torch.testing.assert_close(torch.jit.trace(model, x, check_trace=False)(x), expected)
        torch.testing.assert_close(torch.jit.script(model)(x), expected)
    graphs = torch.export.export(model, (x,)).graph, torch.fx.symbolic_trace(model).graph
    assert "bfloat16" not in "".join(map(str, graphs))


@apart
def test_a_traceback_through_a_model_is_as_without_mezzo(device):
    def frames():
        with pytest.raises(RuntimeError) as caught:
            Net(device)(torch.ones(3, device=device))
        return [(frame.filename, frame.lineno) for frame in traceback.extract_tb(caught.tb)]

    expected = frames()
    amp.install(dtype="bf16")
    assert frames() == expected


@pytest.mark.only_on("cpu")
@apart
def test_another_device_is_refused_by_name(device):
    amp.install()
    with pytest.raises(RuntimeError, match='not on "xpu"'), torch.autocast("xpu"):
        pass
    with torch.autocast("xpu", enabled=False):
        assert product("cpu") == FP32
