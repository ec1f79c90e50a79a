"""Casting on CUDA's autocast key, on fake tensors.

A build of torch for the CPU aborts on a fake CUDA tensor that needs a gradient. So these are
forward passes, in a process of their own.
"""

import json

import pytest

from toys import run_python

SCRIPT = """
import json, torch, mezzo
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

OPS = {
    "matmul": lambda x, low: x @ x,
    "linear": lambda x, low: F.linear(x, x),
    "layer_norm": lambda x, low: F.layer_norm(low, [4], x.new_ones(4)),
    "softmax": lambda x, low: low.softmax(-1),
    "mse_loss": lambda x, low: F.mse_loss(low, low),
    "cat": lambda x, low: torch.cat([x, low]),
    "float64": lambda x, low: x.double() @ x.double(),
}

def types(dtype):
    x = torch.empty(4, 4, device="cuda")
    results = {name: op(x, x.to(dtype)) for name, op in OPS.items()}
    assert all(result.is_cuda for result in results.values())
    return {name: str(result.dtype).removeprefix("torch.") for name, result in results.items()}

found = {}
with FakeTensorMode():
    for dtype in (torch.float16, torch.bfloat16):
        seen = found[str(dtype).removeprefix("torch.")] = {}
        with mezzo.autocast(dtype):
            seen["default"] = types(dtype)
            with mezzo.fp32():
                seen["fp32"] = types(dtype)
        with mezzo.autocast(dtype, mezzo.Policy(fp32=["softmax", "aten::linear"])):
            seen["edited"] = types(dtype)
        seen["after"] = types(dtype)
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found():
    return json.loads(run_python(SCRIPT).stdout)


@pytest.mark.parametrize("low", ["float16", "bfloat16"])
def test_ops_on_a_gpu_follow_the_policy_of_their_region(found, low):
    default = dict.fromkeys(["matmul", "linear", "layer_norm", "softmax"], low)
    default |= {"mse_loss": "float32", "cat": "float32", "float64": "float64"}
    assert found[low]["default"] == default
    assert found[low]["edited"] == default | {"softmax": "float32", "linear": "float32"}
    assert found[low]["fp32"] == dict.fromkeys(default, "float32") | {"float64": "float64"}
    assert found[low]["after"]["matmul"] == "float32"
