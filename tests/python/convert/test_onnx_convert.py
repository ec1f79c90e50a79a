"""The policy, the cut and the shapes that models come in."""

import itertools
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import mezzo
from graphs import (
    ALL_LOW,
    BF16,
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

TWO_LAYERS = '["/a/MatMul"] m = MatMul(x, w) r = Relu(m) ["/b/b.0/MatMul"] y = MatMul(r, w)'


def rules(*each):
    return mezzo.Policy(rules=each)


@pytest.mark.parametrize("scope", ["b.0", "b*", "/b/*", "y"])
def test_a_scope_matches_modules_nodes_and_outputs(scope):
    converted = convert(parse(TWO_LAYERS), policy=rules({"scope": scope, "class": "fp32"}))
    assert op_types(converted, "MatMul") == [FP16, FLOAT]


def test_a_scope_matches_the_modules_that_the_exporter_recorded():
    model = parse("m = MatMul(x, w) y = MatMul(m, w)")
    scopes = "['', 'decoder', 'decoder.lm_head', 'linear']"
    model.graph.node[1].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    converted = convert(model, policy=rules({"scope": "*.lm_head", "class": "fp32"}))
    assert op_types(converted, "MatMul") == [FP16, FLOAT]


def test_a_scope_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="rule 1 .*decides no node"):
        mezzo.onnx.convert(parse(TWO_LAYERS), policy=rules({"scope": "c", "class": "fp32"}))


@pytest.mark.parametrize(
    ("op", "when", "expected"),
    [
        ("Gelu", {"approximate": ["none"]}, FLOAT),
        ('Gelu <approximate = "tanh">', {"approximate": ["none"]}, FP16),
        ("LeakyRelu <alpha = 0.1>", {"alpha": [0.1]}, FLOAT),
        ("Transpose <perm = [1, 0]>", {"perm": [[1, 0]]}, FLOAT),
    ],
)
def test_a_condition_sees_attributes_and_their_defaults(op, when, expected):
    model = parse(f"m = MatMul(x, w) h = {op} (m) y = MatMul(h, w)", opset=20)
    assert types(convert(model, policy=rules({"when": when, "class": "fp32"})))["h"] == expected


def test_an_fp32_output_of_a_low_op_is_fp32_arithmetic_on_rounded_inputs():
    weight = np.float32([[300.1, 0], [300.1, 1]])
    model = with_weights(parse("y = MatMul(x, w)", ""), w=weight)
    converted = convert(model, policy=rules({"op": "matmul", "class": "low", "output": "fp32"}))
    x = X * 200.7
    expected = x.astype(np.float16).astype(np.float32) @ weight.astype(np.float16).astype(
        np.float32
    )
    assert expected.max() > 65504
    np.testing.assert_allclose(run_exactly(converted, {"x": x})[0], expected, rtol=1e-6)
    assert converted.graph.initializer[0].data_type == FP16


def test_a_low_output_of_an_fp32_op_is_rounded_once():
    policy = rules({"op": "exp", "class": "fp32", "output": "low"})
    converted = convert(parse("y = Exp(x)", ""), policy=policy)
    assert op_types(converted, "Exp") == [FLOAT]
    np.testing.assert_array_equal(run_exactly(converted, {"x": X})[0], np.exp(X).astype(np.float16))


def test_low_accumulation_is_said_to_be_unused():
    with pytest.warns(UserWarning, match="accumulate"):
        mezzo.onnx.convert(parse(TWO_LAYERS), policy=rules({"op": "matmul", "accumulate": "low"}))


def test_a_banned_op_is_refused_by_name():
    with pytest.raises(ValueError, match='Relu node "r" is banned'):
        mezzo.onnx.convert(parse(TWO_LAYERS), policy=mezzo.Policy(banned=["onnx::Relu"]))


def magic():
    return parse(
        "m = MatMul(x, w) u = acme.Magic(m) y = MatMul(u, w)",
        f"{W}, float[2,2] u",
        domains=["acme"],
    )


def test_the_policy_says_how_loud_an_unknown_op_is():
    assert types(mezzo.onnx.convert(magic(), policy=mezzo.Policy(unknown="ignore")))["u"] == FLOAT
    with pytest.raises(ValueError, match='unknown op "acme::Magic"'):
        mezzo.onnx.convert(magic(), policy=mezzo.Policy(unknown="error"))


def test_the_policy_can_give_a_custom_op_a_class():
    converted = mezzo.onnx.convert(magic(), policy=mezzo.Policy(follow=["acme::Magic"]))
    assert types(converted)["u"] == FP16
    assert len(nodes(converted, "Cast")) == 2


def test_fused_ops_of_onnx_runtime_are_converted():
    random = np.random.default_rng(0)
    model = parse(
        """
        a = com.microsoft.Attention <num_heads = 2> (x, qkv, bias)
        n, , , s = com.microsoft.SkipLayerNormalization (a, x, gain, shift)
        g = com.microsoft.BiasGelu (n, shift)
        r = SimplifiedLayerNormalization (g, gain)
        y = com.microsoft.FusedMatMul (r, out)
        """,
        "",
        "(float[1,3,8] x) => (float[1,3,8] y)",
        domains=["com.microsoft"],
    )
    shapes = {"qkv": (8, 24), "bias": (24,), "gain": (8,), "shift": (8,), "out": (8, 8)}
    with_weights(model, **{n: random.normal(0, 0.3, s).astype("f") for n, s in shapes.items()})
    assert {node.dtype for node in mezzo.onnx.plan(model, target="cpu").nodes} == {"fp16"}
    converted = mezzo.onnx.convert(model, target="cpu")
    feed = {"x": random.normal(size=(1, 3, 8)).astype("f")}
    assert error(session(model).run(None, feed), session(converted).run(None, feed)) < 0.01
    assert 1e-5 < mezzo.onnx.verify(model, converted, data=feed).verification.error < 0.01


def cast_elements(model):
    inferred = onnx.shape_inference.infer_shapes(model).graph
    shapes = {v.name: v.type.tensor_type.shape for v in (*inferred.value_info, *inferred.output)}
    return sum(
        np.prod([size.dim_value for size in shapes[cast.output[0]].dim], dtype=int)
        for cast in nodes(model, "Cast")
    )


@pytest.mark.parametrize("seed", range(40))
def test_no_other_placement_casts_fewer_bytes(seed):
    random = np.random.default_rng(seed)
    rows = {"x": 1}
    lines, sides, readers = [], {"x": False}, {"x": []}
    for i in range(11):
        a, b = random.choice(list(rows), 2)
        op, size, side, reads = [
            (f"MatMul({a}, w)", rows[a], True, [a]),
            (f"Exp({a})", rows[a], False, [a]),
            (f"Concat <axis = 0> ({a}, {b})", rows[a] + rows[b], None, [a, b]),
            (f"ReduceMax({a}, first)", 1, None, [a]),
        ][random.choice(4, p=[0.25, 0.15, 0.4, 0.2])]
        lines.append(f"t{i} = {op}")
        rows[f"t{i}"], sides[f"t{i}"], readers[f"t{i}"] = size, side, []
        for name in reads:
            readers[name].append(f"t{i}")
    readers["t10"].append("x")  # The output is fp32, like the input.
    free = [name for name, side in sides.items() if side is None]

    def cost(choice):
        low = sides | dict(zip(free, choice, strict=True))
        return sum(2 * rows[t] for t in rows if any(low[r] != low[t] for r in readers[t]))

    io = f"(float[1,2] x) => (float[{rows['t10']},2] t10)"
    converted = convert(parse("\n".join(lines), f"{W}, int64[1] first = {{0}}", io))
    least = min(map(cost, itertools.product([False, True], repeat=len(free))))
    assert cast_elements(converted) == least


def test_a_bias_stays_with_its_product():
    converted = convert(parse("m = MatMul(x, w) y = Add(m, b)", f"{W}, float[2] b = {{1, 2}}"))
    assert op_types(converted, "Add") == [FP16]


def test_an_embedding_table_is_halved_even_before_an_fp32_op():
    model = parse("e = Gather(table, ids) y = Exp(e)", "", "(int64[3] ids) => (float[3,64] y)")
    converted = convert(with_weights(model, table=np.ones((1024, 64), np.float32)))
    assert converted.graph.initializer[0].data_type == FP16


@pytest.mark.parametrize(("dtype", "narrow"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
@pytest.mark.parametrize("size", [3, 300_001])
@pytest.mark.parametrize("raw", [True, False])
def test_weights_are_rounded_to_nearest_even(dtype, narrow, size, raw):
    weight = np.random.default_rng(0).normal(size=size).astype(np.float32)
    weight[:3] = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8]
    model = parse("y = MatMul(x, w)", "", f"(float[1,{size}] x) => (float[1] y)")
    data = weight.tobytes() if raw else weight.tolist()
    model.graph.initializer.append(helper.make_tensor("w", FLOAT, [size], data, raw))
    (converted,) = convert(model, dtype).graph.initializer
    assert converted.raw_data == weight.astype(narrow).tobytes()


@pytest.mark.parametrize(
    "creator",
    [
        "Constant <value = float[2,2] {1, 2, 3, 4}> ()",
        "Constant <value_floats = [1.0, 2.0]> ()",
        "ConstantOfShape(shape)",
        "RandomNormal <shape = [2, 2]> ()",
        "RandomUniformLike(x)",
        "EyeLike(x)",
        "Cast <to = 1> (shape)",
    ],
)
def test_a_value_is_born_in_16_bits_unless_a_reader_is_fp32(creator):
    weights = "int64[2] shape = {2, 2}"
    body = f"v = {creator} m = MatMul(x, v) s = Shape(m) y = Size(s)"
    io = "(float[2,2] x) => (int64 y)"
    born_low = convert(parse(body, weights, io))
    assert types(born_low)["v"] == FP16
    assert [cast.input[0] for cast in nodes(born_low, "Cast") if cast.input[0] != "shape"] == ["x"]
    assert types(convert(parse(f"{body} e = Exp(v)", weights, io)))["v"] == FLOAT


def test_an_op_that_copies_a_shape_keeps_its_own_type():
    converted = convert(parse("m = MatMul(x, w) e = EyeLike(m) y = Exp(e)"))
    assert types(converted)["e"] == FLOAT
    assert len(nodes(converted, "Cast")) == 1


def test_a_sparse_initializer_is_converted():
    model = parse("y = MatMul(x, w)", "")
    values = numpy_helper.from_array(np.float32([0.5, 2]), "w")
    indices = numpy_helper.from_array(np.int64([0, 3]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    converted = mezzo.onnx.convert(model, target="cpu")
    assert converted.graph.sparse_initializer[0].values.data_type == FP16
    assert error(X * [0.5, 2], session(converted).run(None, {"x": X})[0]) < 0.001
    assert mezzo.onnx.restore(converted).graph.sparse_initializer == model.graph.sparse_initializer


@pytest.mark.parametrize(
    "body",
    [
        """
        a = MatMul(x, w)
        first = Gather(a, zero)
        last, h = Scan <num_scan_inputs = 1, body = b (float[2] s, float[2] r)
            => (float[2] t, float[2] o) { t = MatMul(r, w) o = Max(s, t) }> (first, a)
        y = MatMul(h, w)
        """,
        """
        a = MatMul(x, w)
        h = Loop (two, ) <body = b (int64 i, bool c) => (bool d, float[2] o) {
          d = Identity(c) r = Gather(a, i) o = MatMul(r, w) }>
        y = MatMul(h, w)
        """,
        """
        a = MatMul(x, w)
        s = SplitToSequence(a)
        t = SequenceMap <body = b (float[1,2] r) => (float[1,2] o) { o = MatMul(r, w) }> (s)
        h = ConcatFromSequence <axis = 0> (t)
        y = MatMul(h, w)
        """,
        """
        a = MatMul(x, w)
        e = SequenceEmpty()
        s = SequenceInsert(e, a)
        o = Optional(s)
        t = OptionalGetElement(o)
        h = SequenceAt(t, zero)
        y = MatMul(h, w)
        """,
    ],
    ids=["Scan", "Loop", "SequenceMap", "Optional"],
)
def test_16_bits_pass_through_control_flow_and_containers(body):
    original = parse(
        body.replace("(two, )", '(two, "")'), f"{W}, int64 zero = {{0}}, int64 two = {{2}}"
    )
    converted = convert(original)
    assert len(nodes(converted, "Cast")) == 2
    assert mezzo.onnx.verify(original, converted, data={"x": X}, tolerance=0.002).passed
    loadable = session(convert(original, target="cpu"))
    assert error(session(original).run(None, {"x": X}), loadable.run(None, {"x": X})) < 0.002


def test_a_sequence_that_is_an_output_holds_its_writers():
    io = "(float[2,2] x) => (seq(float[2,2]) y)"
    original = parse("m = MatMul(x, w) y = SequenceConstruct(m, m)", io=io)
    converted = convert(original, policy=ALL_LOW)
    assert interface(converted) == interface(original)
    assert true_error(original, converted) < 0.002


def test_a_name_that_a_subgraph_shadows_is_another_value():
    original = parse(
        """
        m = MatMul(x, w)
        same = Cast <to = 1> (m)
        y = Loop (two, go, x) <body = b (int64 i, bool c, float[2,2] m) => (bool d, float[2,2] o) {
          d = Identity(c) e = Exp(m) o = MatMul(e, same) }>
        """,
        f"{W}, int64 two = {{2}}, bool go = {{1}}",
    )
    feed = {"x": X / 4}
    product = (X / 4) @ np.float32([[0.5, 0.25], [-0.25, 1]])
    expected = np.exp(np.exp(X / 4) @ product) @ product
    assert error(expected, session(convert(original)).run(None, feed)[0]) < 0.005


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("taken", [False, True])
def test_branches_may_name_their_results_as_the_if_does(dtype, taken):
    results = "(float[2,2] logits, float[2,2] present)"
    model = parse(
        f"""logits, present = If(c) <
          then_branch = a () => {results} {{ present = Identity(x) logits = MatMul(x, w) }},
          else_branch = b () => {results} {{ present = MatMul(w, x) logits = Add(w, present) }}>""",
        io=f"(float[2,2] x, bool c) => {results}",
    )
    feed = {"x": X, "c": np.array(taken)}
    assert 0 < true_error(model, convert(model, dtype), feed) < 0.01


def test_a_function_gets_its_attributes_and_their_defaults():
    original = parse(
        "a = local.Scaled <by = 3.0> (x, w) y = local.Scaled (a, w)",
        domains=["local"],
        tail="""
        <domain: "local", opset_import: ["" : 18]>
        Scaled <by: float = 0.5> (p, q) => (r) {
          r = Mul(m, k) m = MatMul(p, q) k = Constant <value_float: float = @by> ()
        }""",
    )
    weight = np.float32([[0.5, 0.25], [-0.25, 1]])
    assert error(X @ weight @ weight * 1.5, run_exactly(convert(original), {"x": X})[0]) < 0.002


def test_a_weight_that_is_an_input_keeps_its_type_until_it_is_named():
    original = parse("y = MatMul(x, w)")
    original.graph.input.append(helper.make_tensor_value_info("w", FLOAT, [2, 2]))
    with pytest.warns(UserWarning, match="weights are also inputs"):
        assert interface(mezzo.onnx.convert(original)) == interface(original)
    assert convert(original, keep_io_types=["x", "y"]).graph.initializer[0].data_type == FP16
    original.ir_version = 3
    original.opset_import[0].version = 8
    assert convert(original).graph.initializer[0].data_type == FP16


@pytest.mark.parametrize("name", ["existing_cast", "output_also_consumed", "if_captures"])
def test_low_io_may_come_in_a_second_conversion(name):
    original = case(name)
    converted = convert(convert(original), keep_io_types=False)
    assert {kind.tensor_type.elem_type for _, kind in interface(converted)} == {FP16}
    actual = run_exactly(converted, {"x": X.astype(np.float16)})
    assert error(session(original).run(None, {"x": X}), actual) < 0.003
    kinds = types(converted)
    assert all(kinds[cast.input[0]] != kinds[cast.output[0]] for cast in nodes(converted, "Cast"))


def test_stale_shapes_and_metadata_survive():
    original = parse(TWO_LAYERS, f"{W}, float[7,7] r")
    original.doc_string, original.producer_name = "about", "someone"
    original.metadata_props.add(key="labels", value="cat, dog")
    with pytest.warns(UserWarning, match="does not pass ONNX's full check"):
        converted = mezzo.onnx.convert(original)
    assert converted.graph.value_info[0].type.tensor_type.elem_type == FP16
    restored = quietly(mezzo.onnx.restore, converted)
    for field in ("doc_string", "producer_name", "metadata_props", "opset_import", "ir_version"):
        assert getattr(restored, field) == getattr(original, field)


def test_float64_is_left_alone_and_so_is_the_argument():
    original = parse("y = MatMul(x, x)", "", "(double[2,2] x) => (double[2,2] y)")
    assert convert(original) == original
    original = parse(TWO_LAYERS)
    convert(original)
    assert original == parse(TWO_LAYERS)


def test_bf16_for_the_cpu_provider_loads_and_says_how_little_it_is():
    with pytest.warns(UserWarning, match="no bf16 arithmetic"):
        converted = mezzo.onnx.convert(parse(TWO_LAYERS), "bf16", target="cpu")
    session(converted)
    assert BF16 not in op_types(converted, "MatMul")


def test_the_plan_gives_each_node_a_type_and_a_reason():
    report = mezzo.onnx.plan(case("constant_past_fp16"))
    assert [(node.name, node.op, node.dtype) for node in report.nodes] == [
        ("m", "MatMul", "fp16"),
        ("y", "Mul", "fp32"),
    ]
    assert "too large" in report.nodes[1].reason
    conversion = report.conversion
    assert (conversion.weight_bytes, conversion.low_weight_bytes, conversion.casts) == (12, 8, 2)
    assert conversion.bytes_after == convert(case("constant_past_fp16")).ByteSize()


def test_conversion_imports_no_torch():
    code = "import sys, mezzo; mezzo.onnx.convert; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_batch_first_rnn_loads_in_the_cpu_provider():
    model = parse(
        """
        h = GRU <hidden_size = 4> (x, wx, wh)
        s = Squeeze(h, one)
        t = Transpose <perm = [1, 0, 2]> (s)
        y = MatMul(t, out)
        """,
        "int64[1] one = {1}",
        "(float[n,b,4] x) => (float[b,n,4] y)",
    )
    shapes = {"wx": (1, 12, 4), "wh": (1, 12, 4), "out": (4, 4)}
    with_weights(model, **{name: np.ones(shape, "f") for name, shape in shapes.items()})
    with pytest.warns(UserWarning, match='fails on the Transpose node "t"'):
        mezzo.onnx.convert(model)
    converted = mezzo.onnx.convert(model, target="cpu")
    assert [op_types(converted, op) for op in ("GRU", "Transpose", "MatMul")] == [
        [FP16],
        [FLOAT],
        [FP16],
    ]
    session(converted)


def test_a_scope_reaches_into_calls_and_branches():
    original = parse(
        """
        [body] a = local.Outer(x, w)
        [head] b, same = local.Outer <by = 2.0> (a, w)
        [choice] y = If (yes) <then_branch = t () => (float[2,2] t) { t = MatMul(b, w) },
                               else_branch = e () => (float[2,2] e) { e = Identity(same) }>
        """,
        f"{W}, bool yes = {{1}}",
        domains=["local"],
        tail="""
        <domain: "local", opset_import: ["local" : 1]>
        Outer <by> (p, q) => (r, p) { r = local.Inner <by: float = @by> (p, q) }
        <domain: "local", opset_import: ["" : 17]>
        Inner <by: float = 0.5> (p, q) => (r) { r = Gemm <alpha: float = @by> (p, q) }""",
    )
    converted = convert(original, policy=rules({"scope": ["head", "choice"], "class": "fp32"}))
    assert [node.name for node in nodes(converted, "Gemm")] == ["body/r/r", "head/r/r"]
    assert op_types(converted, "Gemm") + op_types(converted, "MatMul") == [FP16, FLOAT, FLOAT]
    weight = np.float32([[0.5, 0.25], [-0.25, 1]])
    assert error(X @ weight @ weight @ weight, run_exactly(converted, {"x": X})[0]) < 0.002


def test_a_layer_norms_statistics_keep_their_stash_type():
    original = parse(
        "n, mean = LayerNormalization(x, gain) a = Add(n, mean) y = MatMul(a, w)",
        f"{W}, float[2] gain = {{1, 2}}",
    )
    kinds = types(convert(original, "bf16", policy=ALL_LOW))
    assert (kinds["n"], kinds["mean"], kinds["a"]) == (BF16, FLOAT, BF16)


def test_a_custom_op_that_reads_no_floats_is_not_expected_to_write_16_bits():
    model = parse("u = acme.Magic() y = MatMul(u, w)", f"{W}, float[2,2] u", domains=["acme"])
    assert types(convert(model, policy=mezzo.Policy(follow=["acme::Magic"])))["u"] == FLOAT
