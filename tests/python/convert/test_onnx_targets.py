"""Targets that sum in 16 bits, or lack kernels. tests/webgpu checks WebGPU against the real one."""

import numpy as np
import pytest

import mezzo
from graphs import ALL_LOW, BF16, FLOAT, FP16, convert, error, nodes, op_types, parse, session
from sums import GROUPED, LOW_SUMS, OTHERS, PRODUCTS, model_for, normal


def weight_types(model):
    return {each.data_type for each in model.graph.initializer if np.prod(each.dims) > 1000}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_long_product_is_split_and_means_the_same(name):
    model, feed = PRODUCTS[name]()
    converted = convert(model, target="webgpu")
    op = model.graph.node[0].op_type
    assert len(nodes(converted, op)) > 2
    assert set(op_types(converted, op)) == weight_types(converted) == {FP16}
    restored = session(mezzo.onnx.restore(converted)).run(None, feed)
    assert error(session(model).run(None, feed), restored) < 5e-4


@pytest.mark.parametrize("name", GROUPED | OTHERS)
def test_any_other_long_sum_is_in_fp32_on_weights_in_16_bits(name):
    model, _ = (GROUPED | OTHERS)[name]()
    converted = convert(model, target="webgpu", policy=ALL_LOW)
    assert op_types(converted, model.graph.node[0].op_type) == [FLOAT]
    assert weight_types(converted) <= {FP16}


def test_a_sum_of_unknown_length_is_in_fp32():
    model = parse("y = MatMul(a, b)", "", "(float[4,n] a, float[n,4] b) => (float[4,4] y)")
    assert op_types(convert(model, target="webgpu"), "MatMul") == [FLOAT]
    assert op_types(convert(model, target="cuda"), "MatMul") == [FP16]


@pytest.mark.parametrize(("accumulate", "expected"), [("fp32", FLOAT), ("low", FP16)])
@pytest.mark.parametrize("target", ["webgpu", "tensorrt"])
def test_a_rule_says_in_which_type_to_sum(target, accumulate, expected):
    model, _ = PRODUCTS["matmul"]()
    policy = mezzo.Policy(rules=[{"op": "matmul", "accumulate": accumulate}])
    converted = mezzo.onnx.convert(model, target=target, policy=policy)
    assert op_types(converted, "MatMul") == [expected]
    assert weight_types(converted) == {FP16}


def test_tensorrt_gets_the_casts_that_it_fuses_into_a_sum_in_fp32():
    model, _ = PRODUCTS["matmul"]()
    policy = mezzo.Policy(rules=[{"op": "matmul", "accumulate": "fp32"}])
    converted = convert(model, target="tensorrt", policy=policy)
    widened = {cast.output[0] for cast in nodes(converted, "Cast") if cast.attribute[0].i == FLOAT}
    assert set(nodes(converted, "MatMul")[0].input) == widened


def test_the_emulated_product_rounds_after_every_term():
    x, w = (each.astype(np.float16) for each in (normal(5, 700), normal(700, 37)))
    model, feed = model_for("y = MatMul(x, w)", x.astype("f"), w=w.astype("f"))
    total = np.zeros((5, 37), np.float16)
    for k in range(700):
        total = (total + np.outer(x[:, k].astype("d"), w[k])).astype("f").astype(np.float16)

    def differing(_, actual):
        return np.mean(actual["y"] != total)

    converted = convert(model, target="webgpu")
    assert mezzo.onnx.verify(model, converted, data=feed, metric=differing).verification.error == 0


@pytest.mark.parametrize("name", PRODUCTS | GROUPED | OTHERS)
def test_emulated_sums_of_small_whole_numbers_are_exact(name):
    model, feed = (PRODUCTS | GROUPED | OTHERS)[name]()
    for weight in model.graph.initializer:
        if weight.data_type == FLOAT:
            weight.raw_data = np.sign(np.frombuffer(weight.raw_data, "f")).tobytes()
    feed = {"x": np.trunc(feed["x"] / 3.5)}
    converted = convert(model, target="webgpu", policy=LOW_SUMS)
    assert mezzo.onnx.verify(model, converted, data=feed, metric="l2").verification.error < 5e-4


def test_verify_takes_the_target_from_the_file_unless_it_is_told():
    ones = np.ones((8192, 2), np.float32)
    model, feed = model_for("[deep] y = MatMul(x, w)", ones.T, w=ones)
    unsafe = convert(model, target="webgpu", policy=LOW_SUMS)
    assert mezzo.onnx.verify(model, unsafe, data=feed).verification.error == 1 - 2048 / 8192
    report = mezzo.onnx.verify(model, unsafe, data=feed, target="generic")
    assert report.passed
    assert report.verification.narrow_sums.nodes == ["deep"]
    assert "With sums in 16 bits, as on WebGPU, the error would be 7.50e-1" in str(report)
    assert "mezzo.target" not in str(mezzo.onnx.restore(unsafe).metadata_props)


def test_a_sum_that_has_16_bits_already_is_warned_of_and_then_emulated():
    model, feed = PRODUCTS["matmul"]()
    again = convert(convert(model), target="webgpu")
    assert any("not safe" in w for w in mezzo.onnx.plan(convert(model), target="webgpu").warnings)
    assert mezzo.onnx.verify(model, again, data=feed).verification.target == "webgpu"


def test_a_node_that_the_target_cannot_run_fails_by_name():
    body = 'a = Conv(x, w) [cubic] b = Resize<mode = "cubic">(a, , s) y = Conv(b, w)'
    weights = {"w": normal(2, 2, 1, 1), "s": np.float32([1, 1, 2, 2])}
    model, feed = model_for(body, normal(1, 2, 4, 4), **weights)
    report = mezzo.onnx.verify(model, convert(model), data=feed, target="webgpu")
    assert (report.passed, report.verification.no_kernel) == (False, "cubic")


def test_a_sum_that_is_not_emulated_is_said_to_be_so():
    model, feed = model_for(
        'y = Einsum<equation = "ik,kj->ij">(x, w)', normal(4, 8), w=normal(8, 4)
    )
    (warning,) = mezzo.onnx.verify(model, convert(model), data=feed, target="webgpu").warnings
    assert "Einsum" in warning


@pytest.mark.parametrize(("target", "expected"), [("cuda", FLOAT), ("tensorrt", BF16)])
def test_a_target_gets_only_the_kernels_that_it_has(target, expected):
    body = "a = Conv(x, w) b = MaxPool<kernel_shape = [2]>(a) y = Conv(b, w)"
    model, _ = model_for(body, normal(1, 2, 8), 22, w=normal(2, 2, 1))
    assert op_types(convert(model, "bf16", target=target), "MaxPool") == [expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "vulkan"}, "generic, cpu, webgpu, cuda, tensorrt"),
        ({"target": "webgpu", "dtype": "bf16"}, "has no bf16; use fp16"),
        ({"provider": "cpu"}, "a provider needs data"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        mezzo.onnx.convert(parse("y = MatMul(x, w)"), **options)


@pytest.mark.parametrize(
    ("provider", "message"),
    [("cuda", "install onnxruntime-gpu"), ("WebGPU", "onnxruntime-ep-webgpu"), ("cpuu", '"cpu"')],
)
def test_a_missing_provider_is_named_with_its_cure(provider, message):
    model = parse("y = MatMul(x, w)")
    with pytest.raises(ValueError, match=f"has no provider .*{message}"):
        mezzo.onnx.verify(model, convert(model), provider=provider)


@pytest.mark.parametrize(("provider", "dtype"), [("cpu", "fp16"), ("mezzo", "bf16")])
def test_verify_judges_the_providers_own_results(provider, dtype):
    model, feed = PRODUCTS["matmul"]()
    converted = convert(model, dtype)
    (y,) = mezzo.onnx.session(converted).run(None, feed)
    options = {"data": feed, "metric": lambda _, actual: np.mean(actual["y"] != y)}
    real = mezzo.onnx.verify(model, converted, provider=provider, **options).verification
    assert (real.error, real.provider) == (0, provider)
