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

def types(dtype, names=OPS):
    x = torch.empty(4, 4, device="cuda")
    results = {name: OPS[name](x, x.to(dtype)) for name in names}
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
        seen["after"] = types(dtype, ["matmul"])
print(json.dumps(found))
"""


SUMS = """
import json, torch, mezzo
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

cublas = torch.backends.cuda.matmul
policy = mezzo.Policy(rules=[{"op": "aten::mm", "accumulate": "low"}])

class Spy(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            self.switch = cublas.allow_fp16_accumulation
        return op(*args, **kwargs or {})

def switch_during(op, dtype="fp16", device="cuda", shape=(4, 4)):
    x = torch.empty(shape, device=device)
    with Spy() as spy, mezzo.autocast(dtype, policy):
        try:
            op(x, x)
        except RuntimeError:
            assert shape == (4, 5)
    return [spy.switch, cublas.allow_fp16_accumulation]

with FakeTensorMode():
    found = {
        "named": switch_during(torch.mm),
        "failing": switch_during(torch.mm, shape=(4, 5)),
        "other op": switch_during(torch.bmm, shape=(2, 4, 4)),
        "bf16": switch_during(torch.mm, dtype="bf16"),
        "cpu": switch_during(torch.mm, device="cpu"),
    }
    cublas.allow_fp16_accumulation = True
    found["on already"] = switch_during(torch.mm)
print(json.dumps(found))
"""


def test_low_accumulation_turns_on_cublas_s_switch_for_the_op_alone():
    assert json.loads(run_python(SUMS).stdout) == {
        "named": [True, False],
        "failing": [True, False],
        "other op": [False, False],
        "bf16": [False, False],
        "cpu": [False, False],
        "on already": [True, True],
    }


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
