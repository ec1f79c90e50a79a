"""Initialized models under torch.compile. The oracle is the same model, uncompiled."""

import copy
import dataclasses
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import HashStore
from torch.utils.checkpoint import checkpoint

import mezzo
from graph_spy import BF16, FP16, FP32, HEAD_IN_FP32, Block, Net, fresh_spy, products
from mezzo._extension import native
from toys import Weight, assert_identical, loss_of, mlp, prepared, relative_error, snapshot, step

ONE_LAYER = {"scope": "7.layer", "op": "matmul", "class": "fp32", "output": "low"}

# Dynamo hides this warning of its own, but not where warnings are errors.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")


spy = pytest.fixture(fresh_spy, name="spy")


class EveryClass(nn.Module):
    """Returns the result of each of its ops."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(40, 8), nn.LayerNorm(8)
        self.conv, self.batch = nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6)
        self.layer, self.head = nn.Linear(8, 8), nn.Linear(8, 40)

    def forward(self, tokens):
        ops = {"embedding": self.table(tokens)}
        ops["linear"] = x = self.layer(ops["embedding"])
        ops["layer_norm"] = self.norm(x)
        ops["conv"] = self.conv(ops["layer_norm"])
        ops["batch_norm"] = y = self.batch(ops["conv"])
        ops["attention"] = F.scaled_dot_product_attention(x[None], y[None], y[None])[0]
        ops["softmax"], ops["pow"] = x.softmax(-1), x.pow(2)
        ops["masked"] = x.masked_fill(x > 1, -1e9)
        ops["add"] = ops["attention"] + ops["embedding"]
        ops["head"] = self.head(ops["add"])
        ops["loss"] = F.cross_entropy(ops["head"].flatten(0, 1), tokens.flatten())
        return ops


def gradients(model):
    return torch.cat([weight.grad.flatten().float() for weight in model.parameters()])


@pytest.mark.parametrize(
    ("level", "dtype", "widens"),
    [("O0", BF16, False), ("O1", FP16, True), ("O2", BF16, False), ("O3", BF16, True)],
)
def test_each_op_has_the_type_and_the_value_that_it_has_uncompiled(spy, level, dtype, widens):
    native.force_widening(widens)
    settings = {"opt_level": level, "dtype": dtype, "policy": HEAD_IN_FP32, "output_dtype": None}
    eager = mezzo.initialize(EveryClass(), **settings)
    model, tokens = copy.deepcopy(eager), torch.randint(40, (3, 6))
    expected, actual = eager(tokens), spy.compile(model)(tokens)
    assert {k: v.dtype for k, v in actual.items()} == {k: v.dtype for k, v in expected.items()}
    assert (actual["linear"].dtype, actual["head"].dtype) == (
        FP32 if level == "O0" else dtype,
        FP32,
    )
    for name, value in expected.items():
        assert relative_error(actual[name], value) < torch.finfo(dtype).eps, name
    expected["loss"].backward()
    actual["loss"].backward()
    assert relative_error(gradients(model), gradients(eager)) < 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(model.batch.running_mean, eager.batch.running_mean)
    in_16_bits = set(products(spy.forward + spy.backward)) - {FP32}
    assert in_16_bits == (set() if widens or level == "O0" else {dtype})


def initialized(model, **settings):
    return mezzo.initialize(model, policy=HEAD_IN_FP32, **settings)


def compiled_and_run_first(spy, model):
    compiled = spy.compile(model)
    compiled(torch.ones(3, 8))
    spy.forward.clear()
    initialized(model)
    return compiled


def with_compiled_parts(spy, model):
    model.body, model.head = spy.compile(model.body), spy.compile(model.head)
    return model


def with_compiled_forward(spy, model):
    model.forward = spy.compile(initialized(model).forward)
    return model


WAYS = {
    "after": lambda spy, model: spy.compile(initialized(model)),
    "before": lambda spy, model: initialized(spy.compile(model)),
    "before, and run": compiled_and_run_first,
    "in place after": lambda spy, model: spy.compile_in_place(initialized(model)),
    "in place before": lambda spy, model: initialized(spy.compile_in_place(model)),
    "forward": with_compiled_forward,
    "caller": lambda spy, model: initialized(model) and spy.compile(lambda x: model(x) * 1),
    "parts after": lambda spy, model: with_compiled_parts(spy, initialized(model)),
    "parts before": lambda spy, model: initialized(with_compiled_parts(spy, model)),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_compile_follows_the_scopes(spy, way):
    x = torch.randn(3, 8)
    assert_identical(WAYS[way](spy, Net())(x), initialized(Net())(x))
    assert products(spy.forward) == [BF16, FP32]


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_steps_and_changes_of_scale_compile_nothing(spy, level, dtype):
    scale = mezzo.LossScale(4, growth_interval=2)
    runs = [prepared(mlp(), opt_level=level, dtype=dtype, loss_scale=scale) for _ in range(2)]
    calls, losses = (runs[0][0], spy.compile(runs[1][0])), ([], [])
    for call, (_, optimizer), seen in zip(calls, runs, losses, strict=True):
        for seed in range(6):
            seen.append(loss_of(call, seed))
            step(seen[-1] * (torch.inf if seed == 2 else 1), optimizer)
        assert dataclasses.astuple(mezzo.stats(optimizer))[:3] == (8, False, 1)
    torch.testing.assert_close(*losses, rtol=2 * torch.finfo(dtype).eps, atol=0)
    assert len(spy.forward) == 1


def test_layers_share_a_graph_unless_a_rule_tells_them_apart(spy):
    layers = nn.Sequential(*(Block() for _ in range(12)))
    mezzo.initialize(layers, opt_level="O1", policy=mezzo.Policy(rules=[ONE_LAYER]))
    x = torch.randn(3, 8, dtype=BF16, requires_grad=True)
    expected = layers(x)
    for layer in layers:
        spy.compile_in_place(layer)
    assert_identical(layers(x), expected)
    assert products(spy.forward) == [BF16, FP32]


@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
def test_only_another_policy_or_kind_of_cpu_gets_another_graph(spy, inside):
    caller = spy.compile(lambda model, x: model(x))
    cases = [(None, False), (None, False), (HEAD_IN_FP32, False), (None, True), (None, False)]
    for policy, widens in cases:
        native.force_widening(widens)
        model, x = mezzo.initialize(Net(), opt_level="O1", policy=policy), torch.ones(3, 8)
        actual = caller(model, x) if inside else spy.compile(model)(x)
        assert_identical(actual, model(x))
    assert products(spy.forward) == [BF16, BF16, BF16, FP32, FP32, FP32]


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(8, 4), nn.BatchNorm1d(4)
        self.register_buffer("average", torch.ones(()))

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x.mean()
        return self.norm(self.layer(x))


@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
def test_a_skipped_step_leaves_no_trace_in_the_buffers(spy, inside):
    caller = spy.compile(lambda model, x: model(x))
    for _ in range(2):  # The second model runs in the first one's graph.
        model, optimizer = prepared(Remembering(), dtype="fp16", loss_scale=8)
        call = (lambda x, model=model: caller(model, x)) if inside else spy.compile(model)
        step(loss_of(call), optimizer)
        before = copy.deepcopy(dict(model.named_buffers()))
        step(call(torch.full((32, 8), torch.inf)).sum(), optimizer)
        assert mezzo.stats(optimizer).skipped
        assert_identical(dict(model.named_buffers()), before)
        assert model.norm.num_batches_tracked == 1
    assert len(spy.forward) == 1


def with_casts_off(body, x):
    with torch.autocast("cpu", enabled=False):
        return body(x)


def in_fp32(body, x):
    with mezzo.fp32():
        return body(x)


def in_fp16(body, x):
    with mezzo.autocast("fp16"):
        return body(x)


RUNS = {
    "casts off": (with_casts_off, FP32),
    "fp32": (in_fp32, FP32),
    "autocast": (in_fp16, FP16),
    "decorator": (mezzo.fp32()(lambda body, x: body(x)), FP32),
    "checkpoint": (lambda body, x: checkpoint(body, x, use_reentrant=False), BF16),
    "checkpoint of fp32": (lambda body, x: checkpoint(in_fp32, body, x, use_reentrant=True), FP32),
    "fp32 around checkpoint": (
        lambda body, x: in_fp32(lambda x: checkpoint(body, x, use_reentrant=False), x),
        FP32,
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_regions_and_checkpoints_work_inside_a_graph(spy, name):
    run, dtype = RUNS[name]
    eager, model = initialized(Net(run)), initialized(Net(run))
    x = torch.randn(3, 8, requires_grad=True)
    eager(x).sum().backward()
    spy.compile(model)(x).sum().backward()
    assert products(spy.forward) == [dtype, FP32]
    assert products(spy.backward).count(dtype) >= 2 + ("checkpoint" in name)
    assert_identical(gradients(model), gradients(eager))


def test_a_graph_break_in_a_submodule_keeps_its_scope(spy):
    class Broken(Block):
        def forward(self, x):
            x = self.layer(x)
            torch._dynamo.graph_break()
            return self.layer(x)

    model, x = Net(), torch.randn(3, 8)
    model.head = Broken()
    initialized(model)
    with torch.no_grad():
        assert_identical(spy.compile(lambda x: model(x), fullgraph=False)(x), model(x))
    assert products(spy.forward) == [BF16, FP32, FP32]


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    cache: torch.Tensor


def test_outputs_are_cast_inside_a_graph(spy):
    model = Weight(torch.ones(2, 2), lambda w: {"a": (w @ w,), "b": Output(w @ w, w @ w)})
    mezzo.initialize(model, output_dtype="fp16")
    can_copy_objects = torch.__version__ >= "2.13"
    output = spy.compile(lambda model: model(), fullgraph=can_copy_objects)(model)
    assert (output["a"][0].dtype, output["b"].logits.dtype) == (FP16, FP16)
    assert output["b"].cache.dtype == BF16


def test_long_sums_stay_in_fp32(spy):
    """In bf16 a sum of ones stops at 256."""

    def forward(table, rows):
        looked_up = F.embedding(rows, table[:1]) + table[1:2][rows]
        return F.layer_norm(looked_up, [2], None, table[2]) + looked_up

    model = mezzo.initialize(Weight(torch.ones(3, 2), forward))
    spy.compile(model)(torch.zeros(1024, dtype=torch.long)).sum().backward()
    assert_identical(model.weight.grad, torch.full((3, 2), 1024, dtype=BF16))


def test_one_graph_serves_any_batch_size(spy, route):
    model = mezzo.initialize(EveryClass())
    compiled = spy.compile(model, dynamic=True)
    with torch.no_grad():
        for tokens in (torch.randint(40, (size, 6)) for size in (3, 5)):
            assert relative_error(compiled(tokens)["loss"], model(tokens)["loss"]) < 2**-8
    assert len(spy.forward) == 1


def test_diagnose_sees_the_ops_of_a_compiled_loss(spy):
    model = Weight(torch.full((8, 4), 300.0), lambda weight, x: x @ weight)

    def loss(model):
        return model(torch.full((2, 8), 300.0)).mean()

    expected = mezzo.diagnose(model, loss, dtype="fp16").findings
    assert expected
    assert (
        mezzo.diagnose(model, spy.compile(loss, fullgraph=False), dtype="fp16").findings == expected
    )


def test_a_function_may_hold_a_whole_step(spy):
    def run(model, optimizer, x):
        step(model(x).square().mean(), optimizer)

    runs = [prepared(Net(), loss_scale=mezzo.LossScale(4, growth_interval=1)) for _ in range(2)]
    compiled = spy.compile(run, fullgraph=False)
    for x in torch.randn(3, 2, 8):
        run(*runs[0], x)
        compiled(*runs[1], x)
    assert_identical(snapshot(*runs[1]), snapshot(*runs[0]))
    assert products(spy.forward) == [BF16, BF16]


@pytest.mark.parametrize(("policy", "types"), [(None, [BF16, BF16]), (HEAD_IN_FP32, [BF16, FP32])])
def test_ddp_cuts_a_graph_only_if_it_enters_no_region(spy, policy, types):
    model, x = mezzo.initialize(Net(), policy=policy), torch.ones(3, 8)
    model.head.weight.data = model.head.weight.data.new_ones(2**17, 8)  # A bucket of its own.
    model.head.bias = None
    torch.distributed.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        assert_identical(spy.compile(parallel, fullgraph=False)(x), model(x))
    finally:
        torch.distributed.destroy_process_group()
    assert products(spy.forward) == types
    assert len(spy.forward) == (1 if policy else 2)


def test_the_hooks_of_a_module_that_was_compiled_first_run_in_its_region(spy):
    model = spy.compile_in_place(Net())
    model.register_forward_hook(lambda module, args, y: (y @ y.T).dtype)
    assert mezzo.initialize(model)(torch.ones(3, 8)) == BF16


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_compiled_part_runs_its_graph_again(spy, reentrant):
    eager, model = (
        initialized(Net(lambda body, x: checkpoint(body, x, use_reentrant=reentrant)))
        for _ in range(2)
    )
    spy.compile_in_place(model.body)
    x = torch.randn(3, 8, requires_grad=True)
    eager(x).sum().backward()
    model(x).sum().backward()
    assert_identical(gradients(model), gradients(eager))
    assert products(spy.forward) == [BF16] * (1 + reentrant)  # Its first pass has no gradients.


def test_deeply_nested_modules_compile_whole(spy):
    model = nn.Linear(8, 8)
    for _ in range(20):
        model = nn.Sequential(model)
    model, x, limit = mezzo.initialize(model), torch.randn(3, 8), sys.getrecursionlimit()
    assert_identical(spy.compile(model)(x), model(x))
    assert products(spy.forward) == [BF16]
    assert sys.getrecursionlimit() == limit


@pytest.mark.parametrize(
    "decay",
    [
        lambda weight: weight.mul_(0.9999),
        lambda weight: weight.data.mul_(0.9999),
        lambda weight: weight.copy_(weight * 0.9999),
        lambda weight: torch._foreach_mul_([weight], 0.9999),
        lambda weight: setattr(weight, "data", weight.data * 0.9999),
    ],
)
def test_a_graph_that_writes_to_a_weight_keeps_its_master(decay):
    model = mezzo.initialize(nn.Linear(8, 8))
    expected = model.weight.float() * 0.9999 * 0.9999
    compiled = torch.compile(
        lambda: decay(model.weight), backend=lambda *_: pytest.fail("compiled")
    )
    with torch.no_grad(), pytest.warns(UserWarning, match="runs uncompiled"):
        compiled()
    with torch.no_grad():
        compiled()
    assert model.weight.float().equal(expected)
