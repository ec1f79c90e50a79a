"""`mezzo.export`. One export takes a second or more, so a model here checks several things."""

import collections
import copy
import sys

import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op
from torch import nn

import mezzo
from graphs import error, nodes, op_types, quietly, session, types
from toys import assert_identical, backward, loss_of, mlp, prepared, snapshot, train

FP32, FP16, BF16 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
ONNX_TYPES = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}
# Two runs that round in different places differ by about one step of the format.
BF16_STEP = 2**-7
X = torch.randn(5, 8, generator=torch.Generator().manual_seed(1))


class Net(nn.Module):
    """Named parts, and whatever forward pass a test needs."""

    def __init__(self, forward, linears="", **parts):
        super().__init__()
        self.function = forward
        for name, part in ({name: nn.Linear(8, 8) for name in linears.split()} | parts).items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture
def exported(tmp_path):
    def export(model, args=(X,), **options):
        mezzo.export(model, args, tmp_path / "model.onnx", **options)
        assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
        onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
        return onnx.load(tmp_path / "model.onnx")

    return export


def feed_of(file, *inputs):
    return {port.name: x.numpy() for port, x in zip(file.graph.input, inputs, strict=True)}


def rounding_once(op):
    """ONNX's reference would round every step inside these, which no runtime does."""
    reference = load_op("", op)

    def run(self, *inputs, **attributes):
        outputs = reference._run(self, *(x.astype("float32") for x in inputs), **attributes)
        return tuple(output.astype(inputs[0].dtype) for output in outputs)

    return type(op, (reference,), {"op_domain": "", "_run": run})


class Gelu(OpRun):
    """Likewise."""

    def _run(self, x, approximate):
        wide = F.gelu(torch.from_numpy(x.astype("float32")), approximate=approximate)
        return (wide.numpy().astype(x.dtype),)


def distance_from(expected, file, *inputs):
    """Of the file's first output, in real 16-bit arithmetic."""
    ops = [Gelu, *map(rounding_once, ("Gemm", "MatMul", "LayerNormalization"))]
    actual = quietly(ReferenceEvaluator(file, new_ops=ops).run, None, feed_of(file, *inputs))
    return error(expected.detach().numpy(), actual[0])


def assert_runs_as(expected, file, *inputs):
    actual = session(file).run(None, feed_of(file, *inputs))[0]
    torch.testing.assert_close(torch.from_numpy(actual), expected, rtol=0, atol=1e-5)


def types_seen(model, kind):
    """The type of each result of the modules of one kind, as the mixed model runs."""
    seen = []
    hooks = [
        module.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
        for module in model.modules()
        if isinstance(module, kind)
    ]
    model(X)
    for hook in hooks:
        hook.remove()
    return [ONNX_TYPES[dtype] for dtype in seen]


def test_a_model_trained_at_o2_exports_both_ways(exported, capfd):
    model, optimizer = prepared(mlp(width=64), opt_level="O2")
    train(model, optimizer, range(20))
    masters = mlp(width=64)
    masters.load_state_dict(mezzo.fp32_state_dict(model))
    options = {"input_names": ["x"], "output_names": ["y"], "dynamic_shapes": ({0: "batch"},)}
    x = torch.randn(33, 8)

    plain = exported(model, casts=False, **options)
    assert_runs_as(masters(x), plain, x)
    assert not nodes(plain, "Cast")
    weights = {w.name: torch.tensor(numpy_helper.to_array(w)) for w in plain.graph.initializer}
    assert_identical(weights, dict(masters.state_dict()))

    mixed = exported(model, **options)
    assert op_types(mixed, "Gemm") == [BF16, BF16]
    assert distance_from(model(x), mixed, x) < BF16_STEP
    deployed = mezzo.onnx.session(mixed).run(None, {"x": x.numpy()})[0]
    assert error(model(x).detach().numpy(), deployed) < BF16_STEP
    for port, name in zip((*mixed.graph.input, *mixed.graph.output), "xy", strict=True):
        tensor = port.type.tensor_type
        assert (port.name, tensor.elem_type, tensor.shape.dim[0].dim_param) == (name, FP32, "batch")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("level", "dtype", "expected"),
    [("O0", "bf16", FP32), ("O1", "fp16", FP16), ("O3", "bf16", BF16)],
)
def test_every_level_exports(exported, level, dtype, expected):
    model, optimizer = prepared(mlp(), opt_level=level, dtype=dtype)
    train(model, optimizer, range(3))
    file = exported(model, X)
    assert op_types(file, "Gemm") == [expected, expected]
    assert distance_from(model(X), file, X) < {FP32: 1e-6, FP16: 2**-10, BF16: BF16_STEP}[expected]


def test_exports_between_backward_and_step_change_nothing(tmp_path):
    def forward(net, x):
        net.seen.append(x.shape)
        if net.broken:
            raise ArithmeticError("no such luck")
        return net.body(x)

    def run(interrupt):
        body = nn.Sequential(mlp(), nn.BatchNorm1d(4), nn.Dropout(), nn.BatchNorm1d(4))
        model = Net(forward, body=body, seen=[], broken=False)
        model, optimizer = prepared(model, dtype="fp16", loss_scale=256)
        body[3].eval()
        train(model, optimizer, range(2))
        backward(loss_of(model, 2), optimizer)
        pending = loss_of(model, 3)
        interrupt(model)
        backward(pending, optimizer)
        optimizer.step()
        train(model, optimizer, range(2))
        modes = [module.training for module in model.modules()]
        return snapshot(model, optimizer), torch.get_rng_state(), modes, len(model.seen)

    def export(model):
        with mezzo.autocast("bf16"):
            mezzo.export(model, X, tmp_path / "model.onnx")
            assert (X @ X.T).dtype == torch.bfloat16
        before = (tmp_path / "model.onnx").read_bytes()
        model.broken = True
        with pytest.raises(torch.onnx.OnnxExporterError, match="no such luck"):
            mezzo.export(model, X, tmp_path / "model.onnx")
        model.broken = False
        assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]

    assert_identical(run(export), run(lambda model: None))


def test_scopes_and_regions_give_each_product_its_type_in_training(exported):
    def forward(net, x):
        x = net.head(net.first(x))
        with mezzo.fp32():
            x = net.precise(x)
            with mezzo.autocast("bf16"):
                x = net.nested(x)
        with torch.autocast("cpu", enabled=False):
            x = net.first(x.float())
        with mezzo.autocast("bf16", mezzo.Policy(fp32=["matmul"])):
            x = net.nested(x)
        return net.first(net.linear(x))

    # The exporter calls the result of the first product "linear" too.
    policy = mezzo.Policy(rules=[{"scope": ["head", "linear"], "class": "fp32"}])
    model = mezzo.initialize(Net(forward, "first head precise nested linear"), policy=policy)
    expected = types_seen(model, nn.Linear)
    assert expected == [BF16, FP32, FP32, BF16, FP32, FP32, FP32, BF16]
    file = exported(model)
    assert op_types(file, "Gemm") == expected
    assert distance_from(model(X), file, X) < BF16_STEP


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        (lambda model: model.body, [BF16, FP32]),
        (lambda model: torch.compile(model, backend="eager"), [BF16, FP32]),
        (
            lambda model: Net(lambda n, x: n.after(n.inner(x)), "after", inner=model),
            [BF16, FP32, FP32],
        ),
    ],
    ids=["submodule", "compiled", "wrapped"],
)
def test_scopes_count_from_the_initialized_model(exported, part, expected):
    model = Net(lambda net, x: net.body(x), body=nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    mezzo.initialize(model, policy=mezzo.Policy(rules=[{"scope": "body.1", "class": "fp32"}]))
    assert op_types(exported(part(model)), "Gemm") == expected


def test_entries_for_either_framework_reach_the_file(exported):
    def forward(net, x):
        x = F.gelu(net.a(F.gelu(net.a(x))), approximate="tanh")
        x = F.leaky_relu(net.a(F.leaky_relu(net.a(x), 0.2)))
        x = net.a(torch.mm(net.a(net.a(x).tanh()), net.a.weight))
        return net.a(torch.matmul(x, net.a.weight))

    rules = [
        {"op": "aten::gelu", "when": {"approximate": ["none"]}, "class": "fp32"},
        {"op": "onnx::LeakyRelu", "when": {"alpha": [0.2]}, "class": "fp32"},
        {"op": ["aten::linear", "aten::matmul"], "class": "low"},
    ]
    policy = mezzo.Policy(fp32=["matmul", "onnx::Tanh"], rules=rules)
    file = exported(mezzo.initialize(Net(forward, "a"), policy=policy))
    assert set(op_types(file, "Gemm")) == {BF16}
    found = {op: op_types(file, op) for op in ("Gelu", "LeakyRelu", "Tanh", "MatMul")}
    wide_then_low = [FP32, BF16]
    assert found == dict.fromkeys(found, wide_then_low) | {"Tanh": [FP32]}


def test_what_the_model_widens_by_hand_stays_wide_until_it_is_cast_back(exported):
    def forward(net, x):
        x = net.a(x)
        wide = x.to(torch.float32)
        x = net.a(net.tanh(net.tanh(wide).to(x.dtype) + net.a(x)))
        return net.a(net.tanh(net.a(net.tanh(x.float()).type_as(x))))

    model = mezzo.initialize(Net(forward, "a", tanh=nn.Tanh()))
    assert op_types(exported(model), "Tanh") == types_seen(model, nn.Tanh) == [FP32, BF16] * 2


def test_a_convolution_keeps_its_scope_when_it_absorbs_its_norm(exported):
    layers = [layer for _ in range(2) for layer in (nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4))]
    policy = mezzo.Policy(rules=[{"scope": ["0", "3"], "class": "fp32"}])
    model = mezzo.initialize(nn.Sequential(*layers), policy=policy)
    file = exported(model, torch.randn(1, 4, 8, 8))
    assert (op_types(file, "Conv"), nodes(file, "BatchNormalization")) == ([FP32, BF16], [])


def test_an_old_opset_keeps_the_scopes(exported):
    policy = mezzo.Policy(rules=[{"scope": "b", "class": "fp32"}])
    model = mezzo.initialize(Net(lambda net, x: net.b(net.a(x)).mean(1), "a b"), policy=policy)
    file = exported(model, opset_version=17)
    assert (file.opset_import[0].version, op_types(file, "Gemm")) == (17, [BF16, FP32])


def test_an_opset_that_lacks_an_op_is_not_passed_over_in_silence(exported):
    with pytest.warns(UserWarning, match="back to opset 13, so the file has opset 18"):
        file = exported(nn.LayerNorm(8), casts=False, opset_version=13)
    assert file.opset_import[0].version == 18


@pytest.mark.parametrize("output_dtype", ["fp16", None])
def test_outputs_have_the_types_that_the_model_returns(exported, output_dtype):
    model = Net(lambda net, x: (y := net.a(x), y.sum(1), y.argmax(1)), "a")
    mezzo.initialize(model, output_dtype=output_dtype)
    file = exported(model)
    found = {port.name: port.type.tensor_type.elem_type for port in file.graph.output}
    expected = [ONNX_TYPES.get(y.dtype, TensorProto.INT64) for y in model(X)]
    assert found == dict(zip(("linear", "sum_1", "argmax"), expected, strict=True))


def test_no_16_bits_reach_the_plain_file(exported):
    def forward(net, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = net.a(x + net.offset)
        y = net.a(x.half().mul_(2)).to(torch.bfloat16)
        return net.a(y.type(torch.HalfTensor)) + torch.ones(8, dtype=torch.float16) + x

    model = Net(forward, "a")
    model.register_buffer("offset", torch.randn(8).bfloat16())
    a, x = copy.deepcopy(model.a), X.bfloat16()
    file = exported(mezzo.initialize(model), x, casts=False)
    assert not {FP16, BF16} & set(types(file).values())
    first = a(x.float() + model.offset)
    assert_runs_as(a(a(2 * first)) + 1 + first, file, x.float())


def test_masters_are_found_wherever_they_are_held_and_caches_stay_empty(exported):
    def forward(net, x):
        net.nested["seen"].append(x)
        return F.linear(F.linear(x, weight), *net.nested["pair"])

    model = Net(forward, "a")
    plain, weight = copy.deepcopy(model.a), model.a.weight
    model.nested = {"pair": (weight, model.a.bias), "seen": collections.deque()}
    file = exported(prepared(model, opt_level="O2")[0], casts=False)
    assert_runs_as(plain(X @ plain.weight.T), file, X)
    assert not model.nested["seen"]


def test_an_rnn_keeps_its_dynamic_length_in_a_second_export(exported):
    plain = nn.GRU(8, 8, batch_first=True)
    model = mezzo.initialize(copy.deepcopy(plain))
    options = {"args": torch.randn(2, 3, 8), "dynamic_shapes": ({1: "length"},)}
    x = torch.randn(2, 6, 8)
    before = model(x)
    assert op_types(exported(model, **options), "GRU") == [BF16]
    assert_runs_as(plain(x)[0], exported(model, casts=False, **options), x)
    assert_identical(model(x), before)


def test_branches_follow_the_region_around_them(exported):
    def forward(net, x):
        with mezzo.fp32():
            x = torch.cond(x.sum() > 0, lambda x: x @ x.t(), lambda x: x.sin() @ x.t(), (x,))
        return torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x.cos() @ x, (x,))

    assert op_types(exported(mezzo.initialize(Net(forward))), "MatMul") == [FP32, FP32, BF16, BF16]


def test_a_language_model_keeps_its_tie_and_its_positions(exported):
    config = transformers.LlamaConfig(
        vocab_size=300,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = mezzo.initialize(transformers.LlamaForCausalLM(config))
    ids = torch.randint(300, (2, 20))
    inputs = {"input_ids": ids[:, :7]}
    file = exported(model, inputs, dynamic_shapes={"input_ids": {1: "length"}})
    assert [sorted(w.dims) for w in file.graph.initializer].count([32, 300]) == 1
    # Eight weights and attention's two. Where the positions take a product too, it is in fp32.
    assert (op_types(file, "Cos"), op_types(file, "MatMul").count(BF16)) == ([FP32], 10)
    assert distance_from(model(ids).logits, file, ids) < BF16_STEP


def test_a_model_that_was_never_initialized_exports_with_external_data(tmp_path):
    model = mlp(width=512)
    mezzo.export(model, [X], str(tmp_path / "m.onnx"), casts=False, external_data=True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert_runs_as(model(X), onnx.load(tmp_path / "m.onnx"), X)


def test_the_other_16_bit_type_becomes_fp32_with_a_warning(exported):
    model = Net(lambda net, x: mezzo.autocast("fp16")(net.b)(net.a(x)), "a b")
    with pytest.warns(UserWarning, match="runs in fp16 is exported in fp32"):
        assert op_types(exported(mezzo.initialize(model)), "Gemm") == [BF16, FP32]


def test_a_banned_op_is_refused_as_in_training(tmp_path):
    model = mezzo.initialize(mlp(), policy=mezzo.Policy(banned=["aten::gelu"]))
    with pytest.raises(ValueError, match=r"aten::gelu is banned in bf16.*casts=False"):
        mezzo.export(model, X, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"model": mlp()}, ValueError, "never initialized.*casts=False"),
        ({"model": torch.sin}, TypeError, "torch.nn.Module"),
        ({"model": nn.Linear(8, 8, device="meta"), "casts": False}, ValueError, '"weight" has no'),
        ({"casts": "fp16"}, TypeError, "True or False"),
        ({"path": ""}, ValueError, "path is empty"),
        ({"path": X}, TypeError, "writes to a path"),
        ({"path": "."}, IsADirectoryError, "name a file"),
        ({"path": "missing/model.onnx"}, FileNotFoundError, "create it first.*missing"),
        ({"dynamo": False}, ValueError, "leave out dynamo=False"),
        ({"export_params": False}, ValueError, "leave out export_params=False"),
        ({"custom_opsets": {}}, ValueError, "custom_opsets; leave it out"),
        ({"input_name": "x"}, TypeError, "input_name"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, monkeypatch, change, kind, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kind, match=message):
        mezzo.export(**{"model": mezzo.initialize(mlp()), "args": X, "path": "m.onnx"} | change)
    assert not list(tmp_path.iterdir())


def test_a_missing_onnxscript_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match="pip install onnxscript"):
        mezzo.export(mlp(), X, tmp_path / "model.onnx", casts=False)


def test_torchs_own_export_points_to_this_one():
    with pytest.raises(RuntimeError, match=r"use mezzo\.export"):
        torch.export.export(mezzo.initialize(mlp()), (X,))
