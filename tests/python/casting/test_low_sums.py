"""`accumulate = "low"`, which only cuBLAS serves."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mezzo

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.only_on("cuda")]

CUBLAS = torch.backends.cuda.matmul
POLICY = mezzo.Policy(rules=[{"op": "aten::mm", "accumulate": "low"}])


class Spy(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            self.switch = CUBLAS.allow_fp16_accumulation
        return op(*args, **kwargs or {})


def switch_during_and_after(op, dtype="fp16", device="cuda", shape=(4, 4)):
    x = torch.ones(shape, device=device)
    outcome = pytest.raises(RuntimeError) if shape == (4, 5) else contextlib.nullcontext()
    with Spy() as spy, mezzo.autocast(dtype, POLICY), outcome:
        op(x, x)
    return spy.switch, CUBLAS.allow_fp16_accumulation


@pytest.mark.parametrize("shape", [(4, 4), (4, 5)], ids=["returns", "raises"])
def test_the_switch_is_on_for_the_named_op_alone(shape):
    assert switch_during_and_after(torch.mm, shape=shape) == (True, False)


def test_other_ops_types_and_devices_leave_it_off():
    assert switch_during_and_after(torch.bmm, shape=(2, 4, 4)) == (False, False)
    assert switch_during_and_after(torch.mm, dtype="bf16") == (False, False)
    assert switch_during_and_after(torch.mm, device="cpu") == (False, False)


def test_a_switch_that_the_user_has_turned_on_stays_on(monkeypatch):
    monkeypatch.setattr(CUBLAS, "allow_fp16_accumulation", True)
    assert switch_during_and_after(torch.mm) == (True, True)
