"""Each metric against its formula, on models that only return what a test gives them."""

import math

import numpy as np
import pytest
from onnx import helper, numpy_helper

import mezzo
from graphs import FLOAT, FP16, convert, op_types, parse
from sums import model_for, normal


def returning(**outputs):
    tensors = {name: numpy_helper.from_array(np.asarray(a)) for name, a in outputs.items()}
    nodes = [helper.make_node("Constant", [], [name], value=t) for name, t in tensors.items()]
    ends = [helper.make_tensor_value_info(n, t.data_type, t.dims) for n, t in tensors.items()]
    graph = helper.make_graph(nodes, "g", [], ends)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def judged(expected, actual, metric=None):
    original, converted = (returning(y=np.float32(each)) for each in (expected, actual))
    return mezzo.onnx.verify(original, converted, data={}, metric=metric).verification


def softmax(logits):
    powers = np.exp(np.float64(logits))
    return powers / powers.sum(-1, keepdims=True)


def detections():
    boxes = np.abs(normal(1, 4, 100, scale=300))
    return np.concatenate([boxes, np.where(normal(1, 80, 100) > 2.5, 0.9, 3e-4)], 1)


A = normal(6, 50)
B = A + normal(6, 50, 1)[..., 0] * 0.3
P, Q = softmax(A), softmax(B)
NORM = np.linalg.norm


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("l2", NORM(B - A) / NORM(A)),
        ("channel", (NORM(B - A, axis=0) / NORM(A, axis=0)).max()),
        ("cosine", (1 - (A * B).sum(1) / NORM(A, axis=1) / NORM(B, axis=1)).max()),
        ("top1", (A.argmax(1) != B.argmax(1)).mean()),
        ("kl", (P * np.log(P / Q)).sum(1).mean()),
    ],
)
def test_a_metric_is_its_formula(metric, expected):
    assert judged(A, B, metric).error == pytest.approx(expected, rel=1e-5)
    assert expected > 0
    assert judged(A, A, metric).error < 1e-12
    assert judged(A, np.where(A > 2, np.nan, A), metric).error == math.inf


def test_kl_takes_probabilities_as_they_are():
    assert judged(P, Q, "kl").error == pytest.approx(judged(A, B, "kl").error, rel=1e-4)


@pytest.mark.parametrize("metric", ["top1", "kl"])
def test_classes_are_found_in_images_and_in_single_scores(metric):
    images = normal(1, 3, 8, 8)
    wrong = images + np.float32([2, 0, 0])[:, None, None]
    pixels = (each.reshape(3, 64).T for each in (images, wrong))
    assert judged(images, wrong, metric).error == judged(*pixels, metric).error > 0.1
    assert judged([[0.99]], [[0.25]], metric).error == pytest.approx(
        judged([[0.99, 0.01]], [[0.25, 0.75]], metric).error
    )


def melody(lengths, phase=0.0, pitches=(0.05, 0.4, 1.3)):
    notes = (
        np.sin(np.arange(n) * pitch + phase) for n, pitch in zip(lengths, pitches, strict=True)
    )
    return np.concatenate(list(notes))[None, None]


def test_spectral_hears_pitch_and_loudness_but_not_phase_or_length():
    tune = melody([8192] * 3)
    assert judged(tune, melody([8192, 9216, 7680], phase=2), "spectral").error < 0.05
    assert judged(tune, tune * 0.9, "spectral").error == pytest.approx(0.1, abs=1e-3)
    assert judged(tune, melody([8192] * 3, pitches=(0.4, 0.05, 1.3)), "spectral").error > 0.5
    assert judged(tune, tune[..., :16384], "spectral").error > 0.3
    assert judged(tune, tune[..., :-1], "l2").error == math.inf


@pytest.mark.parametrize("layout", [(0, 1, 2), (0, 2, 1)])
@pytest.mark.parametrize("ruined", [slice(4, None), 4 + detections()[0, 4:].max(1).argmax()])
def test_the_default_finds_scores_that_boxes_would_hide(layout, ruined):
    right, wrong = detections(), detections()
    wrong[:, ruined] = 0
    assert judged(right.transpose(layout), wrong.transpose(layout), "l2").error < 0.01
    (output,) = judged(right.transpose(layout), wrong.transpose(layout)).outputs
    assert (output.metric, output.error) == ("channel", pytest.approx(1))


@pytest.mark.parametrize("values", [detections(), normal(4, 5000), softmax(normal(8, 1000) * 6)])
def test_the_default_is_l2_where_numbers_are_only_rounded(values):
    rounded = np.float32(values).astype(np.float16)
    assert judged(values, rounded).error == judged(values, rounded, "l2").error


def test_the_default_finds_changed_ids_among_floats():
    rows = np.concatenate([normal(8, 4), np.arange(8)[:, None] + 4093], 1)
    (output,) = judged(rows, rows.astype(np.float16)).outputs
    assert (output.metric, output.error) == ("ids", np.mean(np.float16(rows[:, 4]) != rows[:, 4]))


@pytest.mark.parametrize(
    "ids", ["i = Cast<to = 1>(x)", "i = Gather(table, first)", "s = Sqrt(squares) i = Round(s)"]
)
def test_the_default_finds_a_changed_id_that_is_a_whole_output(ids):
    weights = "float[1] table = {4097}, float[1] squares = {16785409}, int64[1] first = {0}"
    io = "(int64[1] x) => (float[1] y)"
    original = parse(f"{ids} y = Identity(i)", weights, io)
    rounding = parse(f"{ids} h = Cast<to = 10>(i) y = Cast<to = 1>(h)", weights, io)
    assert not mezzo.onnx.verify(original, rounding, data={"x": np.array([4097])})


@pytest.mark.parametrize(
    ("metric", "passed"),
    [
        (None, False),
        ("cosine", True),
        ({"scaled": "cosine"}, True),
        ({"same": "cosine"}, False),
        ({"sc*": "l2:0.2"}, True),
        (["l2:0.2", "same=top1:0"], True),
        (["scaled=cosine", "scaled=l2:0.05"], False),
        ({"scaled": lambda expected, actual: abs(actual / expected - 1.1).max()}, True),
    ],
)
def test_each_output_may_have_its_own_metric_and_tolerance(metric, passed):
    models = returning(same=A, scaled=A), returning(same=A, scaled=A * np.float32(1.1))
    assert mezzo.onnx.verify(*models, data={}, metric=metric).passed == passed


def test_a_function_sees_the_outputs_as_arrays_and_its_errors_come_through():
    models = returning(y=A, ids=np.arange(3)), returning(y=B, ids=np.arange(3) * 2)

    def wrong_ids(expected, actual):
        assert np.array_equal(actual["y"], B)
        return (expected["ids"] != actual["ids"]).sum()

    report = mezzo.onnx.verify(*models, data={}, metric=wrong_ids)
    assert (report.verification.error, report.verification.outputs[0].metric) == (2, "wrong_ids")
    assert not mezzo.onnx.verify(*models, data={}, metric=lambda *_: math.nan)
    with pytest.raises(KeyError, match="boxes"):
        mezzo.onnx.verify(*models, data={}, metric=lambda expected, _: expected["boxes"])
    with pytest.raises(TypeError, match="returns one number"):
        mezzo.onnx.verify(*models, data={}, metric=lambda *_: None)
    for no_error in (lambda *_: -5.0, {"y": np.allclose}, lambda *_: np.False_):
        with pytest.raises(ValueError, match="0 for equal outputs"):
            mezzo.onnx.verify(*models, data={}, metric=no_error)


def test_the_search_goes_by_the_metric():
    x = np.float32([[1, 1 + 2e-4]])
    model, feed = model_for("h = MatMul(x, w) y = MatMul(h, w)", x, w=np.eye(2, dtype="f"))
    model.graph.node.append(helper.make_node("MatMul", ["x", "w"], ["z"]))
    model.graph.output.append(helper.make_tensor_value_info("z", FLOAT, [1, 2]))
    assert op_types(convert(model, data=feed, tolerance=0.01), "MatMul") == [FP16] * 3
    ranked = convert(model, data=feed, metric="y=top1:0")
    assert sorted(op_types(ranked, "MatMul")) == [FLOAT, FLOAT, FP16]


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("cosin", 'did you mean "cosine"'),
        ("kl:1%", r"\[OUTPUT=\]NAME\[:TOLERANCE\]"),
        ("kl:-1", "the tolerance is -1"),
        ("yy=kl", 'no output of the model; .*"y"'),
    ],
)
def test_a_wrong_metric_is_named(metric, message):
    with pytest.raises(ValueError, match=message):
        judged(A, A, metric)
