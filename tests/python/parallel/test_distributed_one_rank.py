"""DDP and FSDP2 on one rank: over NCCL where there is a GPU, and over gloo elsewhere."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed
from torch.distributed.checkpoint.state_dict import set_state_dict

import mezzo
import ranks
from toys import assert_identical
from toys_on_ranks import ADAM, SGD, build, checkpoint, follows_one_process, masters, train

BACKEND = "nccl" if distributed.is_nccl_available() and torch.cuda.is_available() else "gloo"

pytestmark = [
    # What torch says about its own streams and contexts is no failure of mezzo's.
    pytest.mark.filterwarnings(r"default:(?!.*mezzo|PyTorch has no fast)::torch\..*"),
    pytest.mark.usefixtures("one_rank"),
    pytest.mark.parametrize("dtype", ["bf16", "fp16"]),
    pytest.mark.parametrize("opt_level", ["O1", "O2"]),
    pytest.mark.parametrize("kind", ["ddp", "fsdp"]),
]


@pytest.fixture(scope="module", params=[BACKEND])
def one_rank(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(f"{request.param.upper()}_SOCKET_IFNAME", "lo")
        if request.param == "nccl":
            torch.cuda.set_device(0)
        store = distributed.HashStore()
        distributed.init_process_group(request.param, store=store, rank=0, world_size=1)
        yield
        distributed.destroy_process_group()


def test_micro_batches_and_an_overflow_give_the_run_of_plain_fp32(kind, opt_level, dtype):
    follows_one_process(kind, SGD, opt_level=opt_level, dtype=dtype)


def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(kind, opt_level, dtype, tmp_path):
    model, optimizer = build(kind, ADAM, opt_level=opt_level, dtype=dtype)
    assert {weight.device.type for weight in model.parameters()} == {ranks.device()}
    train(model, optimizer, range(4))
    dcp.save(checkpoint(model, optimizer), checkpoint_id=tmp_path)

    other, other_optimizer = build(kind, ADAM, seed=7, opt_level=opt_level, dtype=dtype)
    state = checkpoint(other, other_optimizer)
    dcp.load(state, checkpoint_id=tmp_path)
    stored = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(other, other_optimizer, **stored)

    assert train(other, other_optimizer, [4, 5]) == train(model, optimizer, [4, 5])
    assert_identical(masters(other), masters(model))
    assert mezzo.stats(other_optimizer) == mezzo.stats(optimizer)
