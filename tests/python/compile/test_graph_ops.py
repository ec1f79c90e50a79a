"""mezzo's kernels in Inductor's graphs. The oracle is the same code in fp32, uncompiled."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mezzo
from graph_spy import GraphSpy
from mezzo._extension import native
from toys import assert_identical, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")

sdpa = F.scaled_dot_product_attention
TOKENS = torch.tensor([3, 39, 0, 3, -100, 5])

# Each op with the shapes of its inputs, and the kernel that it should reach.
OPS = {
    "linear": (F.linear, [(3, 9, 16), (7, 16), (7,)], "gemm"),
    "einsum": (lambda *a: torch.einsum("bij,bkj->bik", *a), [(3, 9, 16), (3, 5, 16)], "gemm"),
    "attention": (lambda *a: sdpa(*a, is_causal=True), [(3, 2, 9, 8)] * 3, "attention"),
    "attention with a bias": (sdpa, [*[(3, 2, 9, 8)] * 3, (3, 1, 9, 9)], "attention"),
    "conv": (
        lambda *a: F.conv2d(*a, padding=1),
        [(3, 16, 9, 7), (12, 16, 3, 3), (12,)],
        "convolution",
    ),
    "gelu": (F.gelu, [(3, 101, 70)], "activation"),
    "pool": (lambda x: F.max_pool2d(x, (3, 2), 2, (1, 0)), [(3, 4, 9, 8)], "max_pool"),
    "embedding": (lambda table: F.embedding(TOKENS % 4, table, 1), [(7, 6)], "embedding_backward"),
    "loss": (
        lambda logits: F.cross_entropy(logits.float().view(-1, 40), TOKENS.repeat(len(logits))),
        [(3, len(TOKENS), 40)],
        "cross_entropy",
    ),
    "depthwise": (lambda *a: F.conv2d(*a, groups=8), [(3, 8, 9, 7), (8, 1, 3, 3)], "convolution"),
}


class LikeInductor(GraphSpy):
    """Inductor itself takes seconds for each graph."""

    def __init__(self):
        super().__init__()
        self._backend.compiler_name = self._backend.__name__ = "inductor"

    def kernels(self):
        targets = (
            str(n.target) for graph in self.forward + self.backward for n in graph.graph.nodes
        )
        return [target.split(".")[1] for target in targets if target.startswith("mezzo.")]


@pytest.fixture
def spy():
    """On a CPU with AMX, products are oneDNN's unless they are widened."""
    torch.compiler.reset()
    native.force_widening(True)
    yield LikeInductor()
    native.force_widening(None)


def with_gradients(function, inputs):
    result = function(*inputs)
    slopes = torch.linspace(-1, 1, result.numel()).view(result.shape).bfloat16()
    return [result, *torch.autograd.grad(result, inputs, slopes.to(result))]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", OPS)
def test_a_graph_keeps_the_kernel_also_with_an_open_batch(spy, name, dynamic, dtype):
    op, shapes, kernel = OPS[name]
    compiled = spy.compile(mezzo.autocast(dtype)(lambda *a: op(*a)), dynamic=False)
    for batch in (3, 5)[: 1 + dynamic]:
        inputs = [
            torch.randn([batch, *s[1:]] if s[0] == 3 else s).to(dtype).requires_grad_()
            for s in shapes
        ]
        for each in inputs:
            if dynamic and len(each) == batch:
                torch._dynamo.mark_dynamic(each, 0)
        expected = with_gradients(op, [each.detach().float().requires_grad_() for each in inputs])
        for ours, theirs in zip(with_gradients(compiled, inputs), expected, strict=True):
            assert relative_error(ours, theirs) < torch.finfo(dtype).eps / 2
    assert len(spy.forward) == 1
    assert spy.kernels()[0] == kernel
    assert {name.removesuffix("_backward") for name in spy.kernels()} == {
        kernel.removesuffix("_backward")
    }
    assert any("mezzo." in graph.code for graph in spy.backward)


@pytest.mark.parametrize("recomputes", [False, True])
def test_dropout_draws_anew_for_each_call_and_backward_uses_the_same_mask(spy, recomputes):
    def drop(x):
        return F.dropout(x, 0.5).relu()

    def run(x):
        return [checkpoint(drop, x, use_reentrant=False) if recomputes else drop(x) for _ in "ab"]

    x = torch.ones(200, 100, dtype=torch.bfloat16, requires_grad=True)
    compiled = spy.compile(mezzo.autocast("bf16")(run))
    results = compiled(x)
    assert_identical(torch.autograd.grad(sum(results).sum(), x)[0], sum(results).detach())
    for other in (results[1], compiled(x)[0]):
        assert (results[0] == other).float().mean().item() == pytest.approx(0.5, abs=0.02)
    assert set(spy.kernels()) == {"dropout"}


def test_another_backend_gets_only_atens_ops(spy):
    spy._backend.compiler_name = spy._backend.__name__ = "other"
    spy.compile(mezzo.autocast("bf16")(lambda x, w: x @ w.T))(torch.ones(3, 4), torch.ones(5, 4))
    assert spy.forward
    assert spy.kernels() == []


def test_a_branch_of_cond_has_its_gradient(spy):
    def branches(x, weight):
        return torch.cond(x.sum() > 0, F.linear, lambda x, w: F.linear(-x, w), (x, weight))

    inputs = [torch.rand(shape).bfloat16().requires_grad_() for shape in [(3, 4), (5, 4)]]
    with mezzo.autocast("bf16"):
        actual = with_gradients(spy.compile(branches), inputs)
    for ours, theirs in zip(
        actual, with_gradients(F.linear, [t.float() for t in inputs]), strict=True
    ):
        assert relative_error(ours, theirs) < 2**-8


class Seeing(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.mix = nn.Conv2d(16, 16, 3, padding=1), nn.Linear(8, 8)

    def forward(self, x):
        x = self.mix(self.stem(x).mT)
        return sdpa(x, x, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_inductor_itself_runs_the_kernels(spy, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False)
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    plain, x = Seeing(), torch.randn(2, 16, 8, 5)
    model = mezzo.initialize(copy.deepcopy(plain))
    compiled = torch.compile(model, fullgraph=True)
    for each in (compiled, plain):
        each(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 0.02
    with torch.profiler.profile(acc_events=True) as events:
        compiled(x)
    assert {"mezzo::gemm", "mezzo::attention", "mezzo::convolution"} <= {
        e.name for e in events.events()
    }
