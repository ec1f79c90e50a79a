"""A backend for torch.compile that keeps the graphs of ATen ops, and a model to try it on."""

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import mezzo
from mezzo._extension import native

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
HEAD_IN_FP32 = mezzo.Policy(rules=[{"scope": "head", "class": "fp32"}])
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "mkldnn_rnn_layer", "_scaled_dot")


class GraphSpy:
    def __init__(self):
        self.forward, self.backward = [], []
        self._backend = aot_autograd(
            fw_compiler=self._keeping(self.forward),
            bw_compiler=self._keeping(self.backward),
            partition_fn=min_cut_rematerialization_partition,
        )

    @staticmethod
    def _keeping(graphs):
        def keep(graph, inputs):
            graphs.append(graph)
            return make_boxed_func(graph.forward)

        return keep

    def compile(self, function, fullgraph=True, **options):
        return torch.compile(function, backend=self._backend, fullgraph=fullgraph, **options)

    def compile_in_place(self, module):
        module.compile(backend=self._backend, fullgraph=True)
        return module


def products(graphs):
    """The type of each matrix product, in the order in which they run."""
    return [
        node.all_input_nodes[0].meta["val"].dtype
        for graph in graphs
        for node in graph.graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
        and node.target.__name__.startswith(PRODUCTS)
    ]


def fresh_spy():
    """With the graphs of a CPU that has 16-bit arithmetic, unless a test asks for others."""
    torch.compiler.reset()
    native.force_widening(False)
    yield GraphSpy()
    native.force_widening(None)
    assert native.current_region() is None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return self.layer(x).tanh()


class Net(nn.Module):
    def __init__(self, run=lambda body, x: body(x)):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.run = Block(), nn.Linear(8, 4), run

    def forward(self, x):
        return self.head(self.run(self.body, x))
