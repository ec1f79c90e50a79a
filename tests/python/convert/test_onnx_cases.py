"""Graphs that other converters get wrong."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import mezzo
from graphs import (
    ALL_LOW,
    BF16,
    CASES,
    FLOAT,
    FP16,
    W,
    X,
    case,
    convert,
    error,
    interface,
    nodes,
    op_types,
    parse,
    quietly,
    run_exactly,
    session,
    true_error,
    types,
    with_weights,
)

NAMES = sorted(path.stem for path in CASES.glob("*.onnxtxt"))


def assert_right(original, converted):
    session(converted).run(None, {"x": X})
    assert interface(converted) == interface(original)
    assert FP16 in op_types(converted, "MatMul")
    assert true_error(original, converted) < 0.01


@pytest.mark.parametrize("name", NAMES)
def test_the_case_is_right_and_stays_so_when_converted_again(name):
    original = case(name)
    search = {"data": [{"x": X}], "tolerance": 0.01} if name.startswith("needs_data") else {}
    converted = convert(original, "fp16", target="cpu", **search)
    assert_right(original, converted)
    assert convert(original, "fp16", target="cpu", **search) == converted
    assert convert(converted, "fp16", target="cpu", **search) == converted
    assert convert(converted, "fp16", target="cpu") == converted


@pytest.mark.parametrize("name", NAMES)
def test_the_case_is_right_in_bf16_and_restores(name):
    original = case(name)
    converted = convert(original, "bf16")
    assert BF16 in op_types(converted, "MatMul")
    assert mezzo.onnx.verify(original, converted, data={"x": X}, tolerance=0.05).passed
    deployed = quietly(mezzo.onnx.session, converted).run(None, {"x": X})
    assert error(session(original).run(None, {"x": X}), deployed) < 0.05
    restored = mezzo.onnx.restore(converted)
    assert BF16 not in types(restored).values()
    assert (
        error(session(original).run(None, {"x": X}), session(restored).run(None, {"x": X})) < 0.01
    )


def test_the_overflow_that_needs_data_is_real():
    original = case("needs_data_overflow")
    assert true_error(original, convert(original)) == np.inf


def test_new_names_never_collide():
    original = parse(
        """
        [same] x_fp16 = Relu(x)
        [same] y_fp16 = MatMul(x, w)
        [x_to_fp16] y_fp16_2 = Exp(y_fp16)
        y_fp16_fp32 = Add(y_fp16_2, x_fp16)
        [same] y = MatMul(y_fp16_fp32, w)
        """
    )
    converted = convert(original, target="cpu")
    names = [node.name for node in nodes(converted) if node.name]
    assert len(set(names)) == len(names)
    for node in original.graph.node:
        node.name = ""
    assert_right(original, converted)


def test_nodes_out_of_order_are_sorted_in_every_graph():
    original = case("if_captures")
    shuffled = parse(
        """
        y = If (positive) <
          then_branch = a () => (float[2,2] t) { t = Identity(u) u = MatMul(m, w) },
          else_branch = b () => (float[2,2] e) { e = Exp(m) }>
        positive = Greater(total, zero)
        m = MatMul(x, w)
        total = ReduceSum <keepdims = 0> (x)
        """,
        f"{W}, float zero = {{0}}",
    )
    assert_right(original, convert(shuffled, target="cpu"))


@pytest.mark.parametrize("square", ["Pow(centred, two)", "Mul(centred, centred)"])
def test_a_layer_norm_that_is_spelled_out_does_not_overflow(square):
    original = parse(
        f"""
        h = MatMul(x, eye)
        mean = ReduceMean(h, last)
        centred = Sub(h, mean)
        squares = {square}
        variance = ReduceMean(squares, last)
        root = Sqrt(variance)
        normal = Div(centred, root)
        y = MatMul(normal, eye)
        """,
        "float two = {2}, int64[1] last = {-1}",
        "(float[1,4] x) => (float[1,4] y)",
    )
    converted = convert(with_weights(original, eye=np.eye(4, dtype=np.float32)))
    (y,) = run_exactly(converted, {"x": np.array([[800, -800, 0, 0]], np.float32)})
    np.testing.assert_allclose(y, [[1.414, -1.414, 0, 0]], atol=1e-3)
    assert op_types(converted, "MatMul") == [FP16, FP16]


@pytest.mark.parametrize("tolerance", [None, 0.01])
def test_a_sum_that_the_data_overflows_stays_in_fp32(tolerance):
    original = parse("y = Add(a, b)", "", "(float[1] a, float[1] b) => (float[1] y)")
    feed = {"a": np.float32([58820]), "b": np.float32([33760])}
    assert run_exactly(convert(original, policy=ALL_LOW), feed) == [np.inf]
    converted = convert(original, policy=ALL_LOW, data=[feed], tolerance=tolerance)
    assert run_exactly(converted, feed) == [92580]


def test_an_op_of_an_unknown_domain_gets_fp32_and_is_listed():
    original = parse(
        "m = MatMul(x, w) u = acme.Magic(m) r = Relu(u) y = MatMul(r, w)", domains=["acme"]
    )
    with pytest.warns(UserWarning, match='unknown op "acme::Magic"'):
        converted = mezzo.onnx.convert(original)
    onnx.checker.check_model(converted, full_check=True)
    before, after = nodes(converted, "MatMul")
    (magic,) = nodes(converted, "Magic")
    casts = {node.output[0]: node for node in nodes(converted, "Cast")}
    assert casts[magic.input[0]].input == before.output
    assert casts[magic.input[0]].attribute[0].i == FLOAT
    assert casts[after.input[0]].attribute[0].i == FP16
    assert "acme::Magic" in str(mezzo.onnx.plan(original))


@pytest.mark.parametrize("policy", [None, ALL_LOW], ids=["default", "all low"])
def test_quantization_keeps_its_scales_and_results(policy):
    original = parse(
        """
        m = MatMul(x, w)
        q = QuantizeLinear(m, scale, zero)
        d = DequantizeLinear(q, scale, zero)
        y = MatMul(d, w)
        z = MatMul(x, w)
        """,
        f"{W}, float scale = {{0.0123457}}, int8 zero = {{0}}",
        "(float[2,2] x) => (float[2,2] y, float[2,2] z)",
        opset=21,
    )
    converted = convert(original, policy=policy, target="cpu")
    (scale,) = (t for t in converted.graph.initializer if t.name == "scale")
    assert numpy_helper.to_array(scale) == np.float32(0.0123457)
    assert op_types(converted, "MatMul") == [FLOAT, FLOAT, FP16]
    np.testing.assert_array_equal(
        run_exactly(converted, {"x": X})[0], run_exactly(original, {"x": X})[0]
    )


def convolution(opset):
    model = parse(
        """
        c = Conv(x, k)
        a, b = Split <axis = 1> (c)
        s = Add(a, b)
        y = ReduceMean <axes = [2, 3]> (s)
        """,
        "",
        "(float[1,8,5,5] x) => (float[1,2,1,1] y)",
        opset,
    )
    model.ir_version = 7
    return with_weights(model, k=np.random.default_rng(0).random((4, 8, 3, 3), np.float32))


@pytest.mark.parametrize("opset", [9, 11, 13])
def test_bf16_for_an_old_convolution_raises_the_opset(opset):
    original = convolution(opset)
    with pytest.warns(UserWarning, match=f"raised from {opset} to 22"):
        converted = mezzo.onnx.convert(original, "bf16")
    onnx.checker.check_model(converted, full_check=True)
    assert op_types(converted, "Conv") == [BF16]
    feed = {"x": np.random.default_rng(1).random((1, 8, 5, 5), np.float32)}
    restored = session(mezzo.onnx.restore(converted))
    assert error(session(original).run(None, feed), restored.run(None, feed)) < 0.004


def test_an_opset_that_cannot_be_raised_is_explained():
    original = convolution(13)
    original.graph.node.append(helper.make_node("Scale", ["y"], ["unused"]))
    report = mezzo.onnx.plan(original, "bf16")
    assert any("could not be raised from 13 to 22" in warning for warning in report.warnings)
    assert (report.nodes[0].dtype, report.nodes[0].reason) == (
        "fp32",
        "its op takes this type only in a later opset",
    )


DECODER = """
    k = MatMul(x, w)
    present_key = Concat <axis = 0> (past_key, k)
    keys = Transpose(present_key)
    y = MatMul(k, keys)
"""
DECODER_IO = "(float[1,2] x, float[n,2] past_key) => (float[1,m] y, float[m,2] present_key)"


def test_a_decoder_keeps_its_cache_in_16_bits():
    original = parse(DECODER, io=DECODER_IO)
    converted = convert(original, keep_io_types=["x", "y"], target="cpu")
    kinds = {name: kind.tensor_type.elem_type for name, kind in interface(converted)}
    assert kinds == {"x": FLOAT, "past_key": FP16, "y": FLOAT, "present_key": FP16}
    assert len(nodes(converted, "Cast")) == 2
    past, narrow = np.zeros((0, 2), np.float32), np.zeros((0, 2), np.float16)
    for token in X:
        expected, past = session(original).run(None, {"x": token[None], "past_key": past})
        actual, narrow = session(converted).run(None, {"x": token[None], "past_key": narrow})
        assert error(expected, actual) < 0.002


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize(
    "policy",
    [None, ALL_LOW, mezzo.Policy(fp32=["onnx::Mul"])],
    ids=["default", "low", "fp32 scale"],
)
def test_a_layer_norm_that_onnx_runtime_fuses_still_loads(opset, policy):
    original = parse(
        """
        h = MatMul(x, w)
        mean = ReduceMean <axes = [-1]> (h)
        centred = Sub(h, mean)
        squares = Pow(centred, two)
        variance = ReduceMean <axes = [-1]> (squares)
        guarded = Add(variance, epsilon)
        root = Sqrt(guarded)
        normal = Div(centred, root)
        scaled = Mul(normal, gain)
        shifted = Add(scaled, shift)
        y = MatMul(shifted, w)
        """,
        f"{W}, float two = {{2}}, float epsilon = {{1e-5}}, float[2] gain = {{1, 2}}, "
        "float[2] shift = {0.5, 0}",
        opset=opset,
    )
    assert_right(original, convert(original, policy=policy, target="cpu"))


@pytest.mark.parametrize(
    ("opset", "node"),
    [(10, 'Resize <mode = "linear"> (c, scales)'), (11, "Hardmax <axis = 1> (c)")],
)
def test_an_opset_is_not_raised_past_a_change_of_meaning(opset, node):
    io = "(float[1,2,4,4] x) => (float[1,2,h,w] y)"
    model = parse(f"c = Conv(x, k) y = {node}", "float[4] scales = {1, 1, 2, 2}", io, opset)
    with pytest.warns(UserWarning, match="would compute something else|no node has") as caught:
        converted = mezzo.onnx.convert(with_weights(model, k=np.ones((2, 2, 1, 1), "f")), "bf16")
    assert "would compute something else" in str(caught[0].message)
    assert converted == model


def test_a_raised_opset_keeps_scopes_and_can_be_verified():
    io = "(float[1,2,4,4] x) => (float[1,2,1,1] y)"
    model = parse("a = Conv(x, k) b = Conv(a, k) y = GlobalLpPool(b)", "", io, opset=13)
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['stem', 'op']")
    with_weights(model, k=np.ones((2, 2, 1, 1), "f"))
    policy = mezzo.Policy(rules=[{"scope": "stem", "class": "fp32"}])
    converted = convert(model, "bf16", policy=policy)
    assert op_types(converted, "Conv") == [FLOAT, BF16]
    assert mezzo.onnx.verify(model, converted).passed
