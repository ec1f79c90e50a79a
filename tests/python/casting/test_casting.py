"""What each class, rule and region does to an op."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mezzo
from beside_fp32 import Formula, assert_as_in_fp32
from toys import assert_identical, mlp, relative_error, run_python, saved_tensors

pytestmark = pytest.mark.usefixtures("device")

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


def under(op, *args, dtype="bf16", **policy):
    with mezzo.autocast(dtype, mezzo.Policy(**policy)):
        return op(*args)


@pytest.mark.parametrize(
    ("op_class", "from_fp32", "from_bf16"),
    [("low", BF16, BF16), ("fp32", FP32, FP32), ("mixed", FP32, BF16), ("follow", FP32, BF16)],
)
@pytest.mark.parametrize("op", ["gelu", "softmax", "layer_norm", "linear", "cumsum"])
def test_any_op_can_be_in_any_class(op, op_class, from_fp32, from_bf16, route):
    function = {
        "gelu": F.gelu,
        "softmax": lambda x: x.softmax(1),
        "layer_norm": lambda x: F.layer_norm(x, [8]),
        "linear": lambda x: F.linear(x, x),
        "cumsum": lambda x: x.cumsum(1),
    }[op]
    x = torch.randn(8, 8).bfloat16().float().requires_grad_()
    seed = torch.randn(8, 8).bfloat16().float()
    expected = torch.autograd.grad(function(x), x, seed)[0]
    for arriving, leaving in ((FP32, from_fp32), (BF16, from_bf16)):
        y = under(function, x.to(arriving), **{op_class: [op]})
        assert y.dtype == leaving
        assert relative_error(y, function(x)) < 2**-8
        assert relative_error(torch.autograd.grad(y, x, seed)[0], expected) < 2**-7


def test_follow_takes_the_widest_type_but_not_that_of_a_scalar():
    narrow = torch.ones(2, dtype=BF16)
    assert under(torch.cat, [narrow, narrow.float()]).dtype == FP32
    assert under(torch.lerp, narrow, narrow.half(), 0.5).dtype == FP32
    assert under(torch.lerp, narrow, narrow, torch.tensor(0.5)).dtype == BF16
    assert under(torch.mul, narrow, torch.tensor(0.5)).dtype == BF16


@pytest.mark.parametrize(
    "module",
    [nn.LayerNorm(32), nn.RMSNorm(32), nn.BatchNorm1d(6), nn.GroupNorm(2, 6)],
    ids=lambda module: type(module).__name__,
)
def test_a_mixed_op_returns_and_saves_its_data_in_16_bits(module, dtype, device):
    module = copy.deepcopy(module).to(device)
    x = (300 * torch.randn(4, 6, 32)).to(dtype).requires_grad_()
    with mezzo.autocast(dtype), saved_tensors() as saved:
        y = module(x)
    assert {y.dtype} | {t.dtype for t in saved if t.numel() == x.numel()} == {dtype}
    assert relative_error(y, module(x.float())) < torch.finfo(dtype).eps / 2


def test_a_banned_op_is_refused_with_its_replacement(dtype):
    p = torch.rand(3)
    with mezzo.autocast(dtype):
        with pytest.raises(RuntimeError, match=r"banned.*binary_cross_entropy_with_logits"):
            F.binary_cross_entropy(p, p)
        with mezzo.fp32():
            inside = F.binary_cross_entropy(p, p)
    assert inside == F.binary_cross_entropy(p, p)


@pytest.mark.parametrize("kind", [torch.float64, torch.int64, torch.complex64])
def test_other_types_are_never_cast(kind):
    x = torch.full((2, 2), 1001, dtype=kind)
    assert_identical(under(torch.mm, x, x), x @ x)


@pytest.mark.parametrize("op_class", ["low", "fp32", "mixed", "follow"])
@pytest.mark.parametrize("statistics", [FP32, BF16])
def test_running_statistics_are_updated_in_every_class(op_class, statistics):
    norm = nn.BatchNorm1d(1, momentum=0.5).to(statistics)
    under(norm, torch.tensor([[2.0], [6.0]], dtype=BF16), **{op_class: ["batch_norm"]})
    assert (norm.running_mean.item(), norm.running_var.item()) == (2, 4.5)


def test_the_callers_destination_and_dtype_are_kept():
    x, out = torch.ones(2, 2, dtype=FP16), torch.zeros(2, 2)
    with mezzo.autocast("fp16"):
        assert torch.mm(x, x, out=out) is out
        assert x.sum(dtype=FP16).dtype == FP16
        assert x.log_() is x
    assert (out.tolist(), x.tolist()) == ([[2, 2], [2, 2]], [[0, 0], [0, 0]])


def test_a_list_of_the_caller_is_not_changed():
    tensors = [torch.ones(1), torch.ones(1, dtype=BF16)]
    under(torch.stack, tensors)
    assert tensors[1].dtype == BF16


def test_a_rule_can_depend_on_an_argument():
    x = torch.ones(1, 1, 4, 4, dtype=BF16)
    rules = [
        {"op": "gelu", "when": {"approximate": ["none"]}, "class": "fp32"},
        {"op": "conv", "when": {"stride": 2, "groups": [1, 3]}, "class": "fp32"},
        {"op": "mse_loss", "when": {"reduction": "none"}, "class": "follow"},
    ]
    with mezzo.autocast("bf16", mezzo.Policy(rules=rules)):
        assert [F.gelu(x, approximate=a).dtype for a in ("none", "tanh")] == [FP32, BF16]
        assert [F.conv2d(x, x, stride=s).dtype for s in (2, (2, 1))] == [FP32, BF16]
        assert [F.mse_loss(x, x, reduction=r).dtype for r in ("sum", "none")] == [FP32, BF16]


def test_an_fp32_output_is_fp32_arithmetic_on_rounded_inputs(route):
    a, b = torch.randn(2, 8, 8)
    actual = under(torch.mm, a, b, rules=[{"op": "matmul", "class": "low", "output": "fp32"}])
    assert_identical(actual, a.bfloat16().float() @ b.bfloat16().float())


def test_a_low_output_is_the_fp32_result_rounded():
    a, b = torch.randn(2, 8, 8)
    actual = under(torch.mm, a, b, rules=[{"op": "matmul", "class": "fp32", "output": "low"}])
    assert_identical(actual, (a @ b).bfloat16())


def test_a_scope_rule_reaches_a_model_that_was_never_initialized():
    model = nn.Sequential(mlp(), nn.Linear(4, 4))
    seen = []
    for layer in (model[0][0], model[0][3], model[1]):
        layer.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    under(model, torch.ones(1, 8), rules=[{"scope": "0.3", "class": "fp32"}])
    assert seen == [BF16, FP32, BF16]


def test_torchs_own_flags_work_inside_a_region(dtype, device):
    x = torch.ones(2, 2)
    with mezzo.autocast(dtype):
        assert torch.is_autocast_enabled()
        assert torch.is_autocast_enabled(device)
        assert torch.get_autocast_dtype(device) == dtype
        with torch.autocast(device, enabled=False):
            assert (x @ x).dtype == FP32
        assert (x @ x).dtype == dtype


def test_a_region_is_a_decorator_and_can_be_entered_again():
    region = mezzo.autocast("fp16")

    @mezzo.fp32()
    def precise(x):
        return x @ x

    @region
    def both(x):
        with region:
            return (x @ x).dtype, precise(x.half()).dtype

    assert both(torch.ones(1, 1)) == both(torch.ones(1, 1)) == (FP16, FP32)


def test_each_thread_has_its_own_region(device):
    everyone_is_in = threading.Barrier(4)
    shared = mezzo.autocast("fp16")
    regions = [shared, shared, mezzo.autocast("bf16"), torch.no_grad()]

    def work(region):
        with region, torch.device(device):
            everyone_is_in.wait()
            types = {(torch.ones(2, 2) @ torch.ones(2, 2)).dtype for _ in range(200)}
            everyone_is_in.wait()
        return types

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, regions)) == [{FP16}, {FP16}, {BF16}, {FP32}]


def test_backward_inside_a_region_runs_in_the_types_of_forward(route):
    a, b = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8)
    with mezzo.autocast("bf16"):
        with mezzo.fp32():
            y = a @ b
        (inside,) = torch.autograd.grad(y.square().sum(), a)
    assert_identical(inside, torch.autograd.grad((a @ b).square().sum(), a)[0])


def test_a_weight_used_many_times_is_saved_once(route):
    cell = nn.Linear(16, 16, bias=False)
    x = torch.ones(1, 16, requires_grad=True)
    with mezzo.autocast("bf16"), saved_tensors() as saved:
        for _ in range(20):
            x = cell(x)
    assert len({t.data_ptr() for t in saved if t.numel() == 256}) == 1


def test_calls_of_a_model_at_o1_share_the_saved_copy_of_a_weight(route):
    model = mezzo.initialize(nn.Linear(16, 16), opt_level="O1")
    x = torch.ones(1, 16, requires_grad=True)
    with saved_tensors() as saved:
        for _ in range(20):
            x = model(x)
    assert len({t.data_ptr() for t in saved if t.numel() == 256}) == 1


def test_a_step_between_two_calls_leaves_the_first_ones_copy_alone():
    model = mezzo.initialize(nn.Linear(1, 1, bias=False), opt_level="O1")
    x, outputs = torch.ones(1, 1, requires_grad=True), []
    for value in (2, 3):
        nn.init.constant_(model.weight, value)
        outputs.append(model(x))
    assert [torch.autograd.grad(y, x)[0].item() for y in outputs] == [2, 3]


@pytest.mark.only_on("cuda")
def test_a_copy_that_a_cuda_graph_owns_is_not_shared_with_a_later_call():
    layer, x = nn.Linear(16, 16), torch.ones(1, 16, requires_grad=True)
    under(layer, x)
    with saved_tensors() as saved:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            under(layer, x)
        under(layer, x)
    assert len({t.data_ptr() for t in saved if t.numel() == 256}) == 2


def test_a_weight_that_has_been_cast_can_be_swapped():
    layer = nn.Linear(1, 1, bias=False)
    under(layer, torch.ones(1, 1))
    torch.utils.swap_tensors(layer.weight, nn.Parameter(torch.full((1, 1), 2.0)))
    assert under(layer, torch.ones(1, 1)).item() == 2


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # Inside torch.
def test_torch_func_and_forward_mode_work_in_a_region(route):
    model, x = mlp(), torch.randn(5, 8)

    def run():
        per_sample = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)
        with torch.autograd.forward_ad.dual_level():
            dual = model(torch.autograd.forward_ad.make_dual(x, x))
            return per_sample, torch.autograd.forward_ad.unpack_dual(dual).tangent

    for actual, expected in zip(under(run), run(), strict=True):
        assert relative_error(actual, expected) < 0.05


@pytest.mark.only_on("cpu")
def test_importing_mezzo_changes_nothing_and_using_it_leaves_torch_autocast_alone():
    run_python("""
        import torch, torch.utils.checkpoint as checkpoint

        def observe():
            torch.manual_seed(0)
            x = torch.randn(8, 8)
            with torch.autocast("cpu", torch.float16):
                y = x @ x
                return [y, y.exp(), y.sum(), torch.cat([x, y]), torch.nn.functional.mse_loss(x, y)]

        def tables():
            ops = ("aten::mm", "aten::add.Tensor")
            return [*map(torch._C._dispatch_dump, ops), checkpoint.CheckpointFunction.forward]

        before, tables_before = observe(), tables()
        import mezzo
        [getattr(mezzo, name) for name in mezzo.__all__]
        assert tables() == tables_before
        with mezzo.autocast("bf16"):
            pass
        torch.testing.assert_close(observe(), before, rtol=0, atol=0)
    """)


def test_an_fp32_region_reports_its_type_to_code_that_asks(device):
    with mezzo.autocast("bf16"), mezzo.fp32():
        assert torch.get_autocast_dtype(device) == FP32


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # Inside torch.
def test_a_model_that_is_compiled_inside_a_region_is_cast(route):
    torch.compiler.reset()
    model, x = mlp(), torch.randn(5, 8)
    compiled = under(torch.compile(model, backend="aot_eager"), x)
    assert compiled.dtype == BF16
    assert relative_error(compiled, model(x)) < 2**-6


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_torch_func_differentiates_a_functional_call(level, dtype, route):
    plain = nn.Sequential(nn.Linear(8, 8), nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu"))
    model = mezzo.initialize(copy.deepcopy(plain), opt_level=level, dtype=dtype)
    x, seeds = torch.randn(2, 5, 3, 8)

    def gradient(net):
        def loss(weights):
            return (torch.func.functional_call(net, weights, (x,)) * seeds).sum()

        return torch.func.grad(loss)(dict(net.named_parameters()))["0.weight"]

    assert relative_error(gradient(model), gradient(plain)) < 4 * torch.finfo(dtype).eps


def test_a_functions_backward_may_multiply_what_it_has_saved_in_mixed_types(dtype):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, left, right):
            context.save_for_backward(left, right)
            return left @ right

        @staticmethod
        def backward(context, gradient):
            left, right = context.saved_tensors
            return gradient @ right.mT, left.mT @ gradient

    model = Formula(lambda net, x: Product.apply(net.layer(x), x.mT))
    assert_as_in_fp32(model, torch.randn(2, 6, 16), dtype=dtype)
