"""Regions in and around compiled code and function transforms, and the caches on disk."""

import pytest
import torch
from torch import nn

import mezzo
from graph_spy import BF16, FP16, FP32, HEAD_IN_FP32, Net, fresh_spy, products
from mezzo._extension import native
from toys import assert_identical, mlp, relative_error, run_python

spy = pytest.fixture(fresh_spy, name="spy")


def test_a_function_follows_the_region_that_it_is_called_in(spy):
    square, x = spy.compile(lambda x: x @ x), torch.ones(2, 2)
    regions = [
        (mezzo.autocast("bf16"), BF16),
        (mezzo.autocast("bf16", mezzo.Policy(fp32=["matmul"])), FP32),
        (mezzo.autocast("fp16"), FP16),
        (mezzo.fp32(), FP32),
    ]
    for region, dtype in regions * 2:
        with region:
            assert square(x).dtype == dtype
    assert len(spy.forward) == len(regions)


def test_a_region_in_a_graph_follows_its_arguments(spy):
    @spy.compile
    def square(x, dtype, policy):
        with mezzo.autocast(dtype, policy):
            inside = x @ x
        return inside.dtype, (x @ x).dtype, inside

    x = torch.ones(2, 2)
    assert square(x, "bf16", None)[:2] == (BF16, FP32)
    assert square(x, FP16, None)[:2] == (FP16, FP32)
    assert square(x, FP16, mezzo.Policy(fp32=["matmul"]))[:2] == (FP32, FP32)
    assert square(x, FP16, mezzo.Policy(fp32=["matmul"]))[:2] == (FP32, FP32)
    assert square(x, FP16, mezzo.Policy(fp32=["conv"]))[:2] == (FP16, FP32)
    assert products(spy.forward) == [BF16, FP16, FP32, FP16]


@pytest.mark.parametrize("way", ["inside", "around a caller", "around the model"])
def test_scopes_reach_a_model_that_was_never_initialized(spy, way):
    model, x, region = Net(), torch.randn(3, 8), mezzo.autocast("bf16", HEAD_IN_FP32)
    call = region(model)
    expected = call(x)
    if way == "inside":
        call = spy.compile(lambda x: region(model)(x))
    elif way == "around a caller":
        call = region(spy.compile(lambda x: model(x)))
    else:
        spy.compile_in_place(model)
    for _ in range(2):
        assert_identical(call(x), expected)
    assert products(spy.forward) == [BF16, FP32]


def test_fp32_around_a_compiled_model_binds_it(spy):
    call, x = spy.compile(mezzo.initialize(mlp())), torch.ones(3, 8)
    call(x)
    with mezzo.fp32():
        call(x)
    assert products(spy.forward) == [BF16, BF16, FP32, FP32]


def test_a_graph_break_inside_a_region_falls_back_to_eager(spy):
    def square(x):
        with mezzo.autocast("bf16"):
            first = x @ x
            torch._dynamo.graph_break()
            second = x @ x
        return first, second, x @ x

    results = spy.compile(square, fullgraph=False)(torch.ones(2, 2))
    assert [result.dtype for result in results] == [BF16, BF16, FP32]


def test_an_error_in_a_graph_leaves_its_region(spy):
    def pick(x, index):
        with mezzo.autocast("bf16"):
            return (x @ x)[index]

    with pytest.raises(IndexError):
        torch.compile(pick, backend="eager", fullgraph=True)(torch.ones(2, 2), torch.tensor([5]))
    assert native.current_region() is None


def test_a_banned_op_is_refused_by_name(spy):
    model = mezzo.initialize(mlp(), policy=mezzo.Policy(banned=["gelu"]))
    with pytest.raises(RuntimeError, match="gelu is banned in bf16"):
        spy.compile(model)(torch.ones(3, 8))


def test_a_subgraph_is_not_shared_between_regions(spy):
    square = torch.compiler.nested_compile_region(lambda x: x @ x)

    def twice(x):
        with mezzo.autocast("bf16"):
            low = square(x)
            with mezzo.fp32():
                return low, square(x)

    assert [y.dtype for y in spy.compile(twice)(torch.ones(2, 2))] == [BF16, FP32]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_grad_and_vmap_give_the_gradient_of_each_sample(spy, route, compiled):
    model, samples = mlp(), torch.randn(3, 2, 8)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def loss(weights, x):
        output = torch.func.functional_call(model, weights, x)
        assert output.dtype == BF16
        return output.square().mean()

    def per_sample(samples):
        with mezzo.autocast("bf16"):
            return torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, samples)

    actual = (spy.compile(per_sample) if compiled else per_sample)(samples)
    for i, x in enumerate(samples):
        expected = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
        for found, exact in zip(actual.values(), expected, strict=True):
            assert found.dtype == FP32
            assert relative_error(found[i], exact) < 2**-5


def test_a_widened_gru_has_no_product_in_16_bits(spy):
    native.force_widening(True)
    model, x = mezzo.initialize(nn.GRU(4, 4)), torch.randn(2, 1, 4)
    with torch._dynamo.config.patch(allow_rnn=True):
        assert relative_error(spy.compile(lambda x: model(x)[0])(x), model(x)[0]) < 2**-7
    assert set(products(spy.forward)) == {FP32}


@pytest.mark.parametrize(
    "region", [torch.autocast("cpu"), mezzo.autocast("bf16")], ids=["torch", "mezzo"]
)
def test_a_write_that_no_schema_declares_reaches_the_graph(spy, region):
    def normalize(x, mean, variance):
        return torch.native_batch_norm(x, None, None, mean, variance, True, 0.5, 1e-5)[0]

    with mezzo.fp32():  # From here on, mezzo's kernels stand before torch.autocast's.
        mean = torch.zeros(2)
    with region:
        spy.compile(normalize)(torch.full((4, 2), 3.0), mean, torch.ones(2))
    assert mean.tolist() == [1.5, 1.5]


SCRIPT = """
    import multiprocessing, os, sys
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.getcwd()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    import torch, mezzo

    mezzo.fp32()
    assert "torch._dynamo" not in sys.modules
    import torch._inductor.compile_fx  # Once, for both processes.
    torch._inductor.config.cpp_cache_precompile_headers = False
    torch._inductor.cpu_vec_isa.valid_vec_isa_list = list  # Probing them takes seconds.

    class Square(torch.nn.Module):
        def forward(self, x):
            return x @ x

    def run(*classes):
        x = torch.full((2, 2), 1 + 2**-10)
        for name in classes:
            policy = mezzo.Policy(**{name: ["matmul"]})
            model = mezzo.initialize(Square(), policy=policy, output_dtype=None)
            expected = x @ x if name == "fp32" else torch.full((2, 2), 2, dtype=torch.bfloat16)
            for call in (model, lambda x: model(x)):
                actual = torch.compile(call, fullgraph=True)(x)
                torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"], flush=True)

    for classes in (["low"], ["fp32", "low"]):
        process = multiprocessing.get_context("fork").Process(target=run, args=classes)
        process.start()
        process.join()
        assert process.exitcode == 0
"""


def test_inductors_cache_on_disk_serves_only_the_same_policy(tmp_path):
    hits = run_python(SCRIPT, cwd=tmp_path).stdout.split()
    assert hits == ["0", "2"]


def test_the_first_region_of_a_process_may_be_made_in_a_graph():
    run_python("""
        import torch
        from mezzo import Policy, autocast

        POLICY = Policy(fp32=["relu"])

        @torch.compile(backend="aot_eager", fullgraph=True)
        def function(x):
            with autocast("bf16", POLICY):
                product = x @ x
                return product.dtype, product.relu()

        dtype, result = function(torch.ones(2, 2))
        assert (dtype, result.dtype) == (torch.bfloat16, torch.float32)
    """)
