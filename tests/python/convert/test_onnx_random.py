"""Random graphs of 4 x 4 tensors, with branches, loops, sequences and awkward constants."""

import numpy as np
import pytest

import mezzo
from graphs import (
    ALL_LOW,
    FP16,
    convert,
    error,
    interface,
    one_thread,
    parse,
    quietly,
    run_exactly,
    session,
    types,
    with_weights,
)

# {o} is the result, {a} and {b} are earlier values and {w} is a weight. None amplifies an error.
STEPS = [
    "{o} = MatMul({a}, {w})",
    "{o} = MatMul({w}, {a})",
    "{o} = Gemm <transB = 1, beta = 0.5> ({a}, {w}, {b})",
    "{o} = Mean({a}, {b})",
    "{o} = Add({a}, {w})",
    "{o} = Max({a}, {b})",
    "{o} = Tanh({a})",
    "{o} = Transpose({a})",
    "{o} = Softmax({a})",
    "{o} = Cast <to = 1> ({a})",
    "{o} = CastLike({a}, {b})",
    "{o}d = Cast <to = 11> ({a}) {o}a = Abs({o}d) {o} = Cast <to = 1> ({o}a)",
    "{o}t = Tanh({a}) {o} = Exp({o}t)",
    "{o}l = Mul({a}, large) {o} = Div({o}l, large)",
    "{o}s = Mul({a}, tiny) {o} = Div({o}s, tiny)",
    "{o}m = Where(mask, lowest, {a}) {o} = Softmax({o}m)",
    "{o}s = Shape({a}) {o}z = ConstantOfShape({o}s) {o} = Add({b}, {o}z)",
    "{o}e = EyeLike({a}) {o} = MatMul({o}e, {b})",
    "{o}c = Constant <value_float = 0.75> () {o} = Mul({a}, {o}c)",
    "{o}s = SequenceConstruct({a}, {b}) {o} = SequenceAt({o}s, one)",
    "{o}q = Mul({a}, {a}) {o}m = ReduceMean({o}q) {o}e = Add({o}m, tiny) {o}r = Sqrt({o}e) "
    "{o} = Div({a}, {o}r)",
    "{o} = LayerNormalization <axis = 0, epsilon = 1.0> ({a}, {w}, {w})",
    "{o} = local.Dense({a}, {w})",
]
CONSTANTS = (
    "float large = {1e6}, float tiny = {1e-9}, float lowest = {-3.4e38}, int64 one = {1}, "
    "int64 two = {2}, bool[4] mask = {1, 0, 0, 0}"
)
DENSE = '<domain: "local", opset_import: ["" : 18]> Dense (p, q) => (r) { r = MatMul(p, q) }'


def block(random, prefix, visible, length):
    """Returns the nodes as text, and the values that they add."""
    lines, made = [], []
    for i in range(length):
        name = f"{prefix}_{i}"
        a, b = random.choice([*visible, *made][-5:], 2)
        kind = random.integers(12) if prefix.count("_") < 2 else 2

        def inner(tag, extra=(), name=name):
            text, values = block(random, name + tag, [*visible, *made, *extra], 3)
            return text, values[-1]

        if kind == 0:
            (then, t), (otherwise, e) = inner("t"), inner("e")
            lines.append(
                f"{name} = If ({random.choice(['yes', 'no'])}) <"
                f"then_branch = t () => (float[4,4] {t}) {{ {then} }}, "
                f"else_branch = e () => (float[4,4] {e}) {{ {otherwise} }}>"
            )
        elif kind == 1:
            body, state = inner("b", [f"{name}h"])
            lines.append(
                f"{name}s = Abs({a}) "
                f"{name} = Loop (two, yes, {name}s) <body = b (int64 {name}i, bool {name}c, "
                f"float[4,4] {name}h) => (bool {name}g, float[4,4] {state}) "
                f"{{ {name}g = Identity({name}c) {body} }}>"
            )
        else:
            lines.append(random.choice(STEPS).format(o=name, a=a, b=b, w=f"w{random.integers(3)}"))
        made.append(name)
    return "\n".join(lines), made


def random_model(seed):
    random = np.random.default_rng(seed)
    body, made = block(random, "v", ["x"], 10)
    outputs = ", ".join(f"float[4,4] {name}" for name in (made[-1], random.choice(made[:-1])))
    model = parse(
        body,
        CONSTANTS,
        f"(float[4,4] x, bool yes, bool no) => ({outputs})",
        domains=["local"],
        tail=DENSE,
    )
    # Positive numbers never cancel.
    weights = {f"w{i}": random.uniform(0.1, 0.4, (4, 4)).astype("f") for i in range(3)}
    x = random.uniform(0.5, 1.5, (4, 4)).astype("f")
    return with_weights(model, **weights), {"x": x, "yes": np.array(True), "no": np.array(False)}


@pytest.mark.parametrize("seed", range(100))
def test_any_graph_converts_loads_and_restores(seed):
    original, feed = random_model(seed)
    expected = run_exactly(original, feed)
    for dtype, policy, target, tolerance in [
        ("fp16", None, "cpu", 0.02),
        ("fp16", ALL_LOW, "cpu", 0.02),
        ("bf16", None, "cpu", 0.1),
        ("bf16", ALL_LOW, "generic", 0.1),
    ]:
        converted = convert(original, dtype, policy=policy, target=target)
        assert interface(converted) == interface(original)
        assert convert(converted, dtype, policy=policy, target=target) == converted
        assert mezzo.onnx.verify(original, converted, data=feed, tolerance=tolerance).passed
        restored = session(mezzo.onnx.restore(converted))
        assert error(expected, restored.run(None, feed)) < tolerance
        if target == "cpu":
            assert error(expected, session(converted).run(None, feed)) < tolerance
            assert error(expected, run_exactly(converted, feed)) < tolerance
        if dtype == "bf16":
            deployed = quietly(mezzo.onnx.session, converted, one_thread())
            assert error(expected, deployed.run(None, feed)) < tolerance
        if (dtype, policy) == ("fp16", ALL_LOW):
            assert FP16 in types(converted).values()
