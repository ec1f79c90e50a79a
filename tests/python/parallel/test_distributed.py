"""DDP, ZeRO and FSDP2 against one process of plain PyTorch. This file is the ranks' script too."""

import copy
import dataclasses
import functools
import itertools
import os
import signal
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import mezzo
import ranks
from mezzo._extension import native
from toys import FIXTURES, Weight, assert_identical, backward, mlp, prepared, step
from toys_on_ranks import (
    ADAM,
    NADAM,
    OVERFLOW,
    SCALE,
    SGD,
    STEPS,
    Net,
    batch,
    build,
    checkpoint,
    follows_one_process,
    local_loss,
    masters,
    train,
)


def as_on_a_gpu(case, *args, **settings):
    native.force_deferred_checks(True)
    try:
        case(*args, **settings)
    finally:
        native.force_deferred_checks(False)


def unread_checks_give_the_same_run_with_one_all_reduce_each(kind):
    def run():
        model, optimizer = build(kind, ADAM, dtype="fp16")
        for index in range(STEPS):
            overflows = (index, distributed.get_rank()) == (OVERFLOW, 1)
            backward(local_loss(model, index) * (torch.inf if overflows else 1), optimizer)
            with torch.profiler.profile() as profile:
                optimizer.step()
            collectives = [e.name for e in profile.events() if e.name.startswith("c10d::")]
            assert collectives == ["c10d::allreduce_"]
            optimizer.zero_grad()
        ends.append([masters(model), dataclasses.astuple(mezzo.stats(optimizer))])

    ends = []
    run()
    as_on_a_gpu(run)
    assert_identical(*ends)


def different_scales_take_no_step_and_are_reported_when_the_check_is_read():
    model, optimizer = build("ddp", torch.optim.SGD, loss_scale=2 + distributed.get_rank())
    step(local_loss(model, 0), optimizer)
    with pytest.raises(RuntimeError, match="different loss scales"):
        mezzo.stats(optimizer)
    assert_identical(masters(model), Net().state_dict())


def an_overflow_outside_the_wrapper_skips_everywhere():
    model, extra = mlp(), Weight(torch.ones(1))
    optimizer = SGD([*model.parameters(), *extra.parameters()])
    mezzo.initialize([model, extra], optimizer, dtype="fp16", loss_scale=SCALE)
    wrapper = DistributedDataParallel(model)
    step(wrapper(batch(0)).mean() + extra() * 1e4 * distributed.get_rank(), optimizer)
    assert (mezzo.stats(optimizer).skipped, mezzo.stats(optimizer).loss_scale) == (True, 512)


def uneven_inputs_end_with_the_same_masters_and_scale():
    model, optimizer = build("ddp", dtype="fp16")
    with model.join():
        for index in range(1 + 3 * distributed.get_rank()):
            step(local_loss(model, index), optimizer)
    ranks.require_same_everywhere(masters(model))
    assert mezzo.stats(optimizer).loss_scale == 2048


def many_uses_sum_in_fp32():
    model = Weight(torch.ones(2, 2), lambda w: sum(w[0, 0].float() for _ in range(1000)))
    model, optimizer = prepared(model, grad_dtype="fp32")
    wrapper = DistributedDataParallel(model)
    backward(wrapper(), optimizer)
    assert model.weight.grad[0, 0] == 1000


def running_statistics_survive_an_overflow_on_one_rank():
    model, optimizer = prepared(nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)), dtype="fp16")
    wrapper = DistributedDataParallel(model)
    step(wrapper(batch(0) * 1e6 ** distributed.get_rank()).square().mean(), optimizer)
    assert mezzo.stats(optimizer).skipped
    assert_identical(model[1].running_var, torch.ones(4))


def a_flattened_checkpoint_keeps_the_scale():
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    model, optimizer = build("fsdp", ADAM)
    train(model, optimizer, range(3))
    weights, state = get_state_dict(model, optimizer, options=options)
    model, optimizer = build("fsdp", ADAM)
    get_state_dict(model, optimizer, options=options)
    stored = {"model_state_dict": weights, "optim_state_dict": state}
    set_state_dict(model, optimizer, **stored, options=options)
    assert mezzo.stats(optimizer).loss_scale == 512


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(33, 16), nn.Linear(16, 33, bias=False)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0)
        self.head.weight, self.gain = self.table.weight, nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        hidden = torch.utils.checkpoint.checkpoint(self.block, self.table(x), use_reentrant=False)
        return nn.functional.cross_entropy(self.head(hidden) * self.gain, (x + 1) % 33)


def fsdp_serves_ties_recomputation_and_ignored_weights():
    plain, model, tokens = Tied(), Tied(), torch.arange(33)
    fully_shard(model.block)
    fully_shard(model, ignored_params={model.gain})
    with torch.no_grad():
        model(tokens)  # Has gathered in fp32.
    model.reshard()
    model, optimizer = prepared(model, dtype="fp16", loss_scale=64)
    step(model(tokens), optimizer)
    plain(tokens).backward()
    norm = nn.utils.get_total_norm([weight.grad for weight in plain.parameters()])
    assert mezzo.stats(optimizer).grad_norm == pytest.approx(norm.item(), rel=0.004)


def a_model_from_the_meta_device_is_never_whole_in_fp32():
    with torch.profiler.profile(profile_memory=True) as profile:
        model = fully_shard(nn.Linear(256, 256, bias=False, device="meta"))
        model.to_empty(device="cpu").weight.detach().fill_(0.01)
        model, optimizer = mezzo.initialize(model, ADAM(model.parameters()))
        for _ in range(2):
            step(model(torch.ones(4, 256)).mean(), optimizer)
        checkpoint(model, optimizer)
    events = profile.profiler.kineto_results.events()
    assert max(event.nbytes() for event in events) == 256 * 256 * 4 // 2


def fsdp_gathers_by_policy():
    model, _ = build("fsdp")
    seen = []
    for layer in model.body[:2]:
        layer.register_forward_pre_hook(
            lambda m, args: seen.append((m.weight.dtype, args[0].dtype))
        )
    local_loss(model, 0)
    assert seen == [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]


def fsdp_sums_in_fp32_and_reduces_as_asked():
    """A bf16 sum stops at 256, and in bf16 257 rounds to 256."""
    for wire, count, expected in [(None, 300, 300), (None, 257, 256), (torch.float32, 257, 257)]:
        model = nn.Sequential(nn.Linear(2, 2, bias=False))
        fully_shard(model, mp_policy=MixedPrecisionPolicy(reduce_dtype=wire))
        model, optimizer = mezzo.initialize(model, SGD(model.parameters()), dtype="bf16")
        for left in reversed(range(count)):
            model.set_requires_gradient_sync(left == 0)
            backward(model(torch.ones(1, 2)).sum(), optimizer)
        assert model[0].weight.grad.to_local().tolist() == [[expected] * 2]


def what_cannot_work_is_refused():
    wrapper = DistributedDataParallel(mlp())
    with pytest.raises(ValueError, match="call initialize first"):
        mezzo.initialize(wrapper.module)
    with pytest.raises(ValueError, match="FSDP at O3"):
        build("fsdp", opt_level="O3")
    with pytest.raises(ValueError, match="param_dtype"):
        mezzo.initialize(fully_shard(mlp(), mp_policy=MixedPrecisionPolicy(torch.float16)))
    with pytest.raises(ValueError, match="have 16 bits"):
        mezzo.initialize(fully_shard(mlp().bfloat16()))
    model, optimizer = prepared(mlp())
    fully_shard(model)
    with pytest.raises(ValueError, match="fully_shard first"):
        optimizer.step()
    with pytest.raises(ValueError, match="parameters_as_bucket_view"):
        build("zero", functools.partial(torch.optim.SGD, parameters_as_bucket_view=True))
    model, optimizer = build("ddp", loss_scale=2 + distributed.get_rank())
    with pytest.raises(RuntimeError, match="different loss scales"):
        step(local_loss(model, 0), optimizer)


def zero_resumes_bit_for_bit(state_dtype):
    model, optimizer = build("zero", ADAM, state_dtype=state_dtype)
    train(model, optimizer, range(4))
    optimizer.consolidate_state_dict()
    stored = [None if distributed.get_rank() else [model.state_dict(), optimizer.state_dict()]]
    distributed.broadcast_object_list(stored)
    other, other_optimizer = build("zero", ADAM, seed=5, state_dtype=state_dtype)
    other.load_state_dict(stored[0][0])
    other_optimizer.load_state_dict(stored[0][1])
    assert train(other, other_optimizer, [4, 5]) == train(model, optimizer, [4, 5])
    assert_identical(masters(other), masters(model))


def keeps_its_moments_in_8_bits(kind):
    model, optimizer = build(kind, ADAM, state_dtype="int8")
    train(model, optimizer, range(2))
    local = getattr(optimizer, "optim", optimizer)
    assert {entry["exp_avg"]["codes"].dtype for entry in local.state.values()} == {torch.uint8}
    if kind == "zero":
        inner = model.module
        del model
        mezzo.restore(inner, optimizer)
        assert {entry["exp_avg"].dtype for entry in local.state.values()} == {torch.float32}


def an_own_step_rounds_the_moments_of_shards():
    with pytest.warns(UserWarning, match="runs its own"):
        follows_one_process("fsdp", NADAM, state_dtype="bf16")


def a_flattened_checkpoint_keeps_8_bit_moments():
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    runs = [build("fsdp", ADAM, state_dtype="int8") for _ in range(2)]
    train(*runs[0], range(2))
    weights, state = get_state_dict(*runs[0], options=options)
    get_state_dict(*runs[1], options=options)
    set_state_dict(*runs[1], model_state_dict=weights, optim_state_dict=state, options=options)
    assert train(*runs[1], [3, 4]) == train(*runs[0], [3, 4])


def resumes_bit_for_bit_from_rank_0_alone(kind, dtype, state_dtype):
    model, optimizer = build(kind, ADAM, dtype=dtype, state_dtype=state_dtype)
    train(model, optimizer, range(4))
    whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights, state = copy.deepcopy(get_state_dict(model, optimizer, options=whole))
    assert bool(state) == (distributed.get_rank() == 0)
    other, other_optimizer = build(kind, ADAM, seed=5, dtype=dtype, state_dtype=state_dtype)
    shared = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(other, weights, options=shared)
    set_optimizer_state_dict(other, other_optimizer, state, options=shared)
    assert train(other, other_optimizer, [4, 5]) == train(model, optimizer, [4, 5])
    assert_identical(masters(other), masters(model))
    assert mezzo.stats(other_optimizer) == mezzo.stats(optimizer)


def saves(kind, dtype, state_dtype):
    model, optimizer = build(kind, ADAM, dtype=dtype, state_dtype=state_dtype)
    train(model, optimizer, range(4))
    dcp.save(
        checkpoint(model, optimizer), checkpoint_id=ranks.folder() / f"{kind}-{dtype}-{state_dtype}"
    )
    ends = [masters(model), train(model, optimizer, [4, 5]), masters(model)]
    torch.save(ends, ranks.folder() / f"{kind}-{dtype}-{state_dtype}-{distributed.get_rank()}.pt")


def resumes(kind, dtype, state_dtype):
    settings = {"seed": 7, "dtype": dtype, "state_dtype": state_dtype}
    model, optimizer = build("meta" if kind == "fsdp" else kind, ADAM, **settings)
    state = checkpoint(model, optimizer)
    dcp.load(state, checkpoint_id=ranks.folder() / f"{kind}-{dtype}-{state_dtype}")
    stored = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(model, optimizer, **stored)
    start, history, end = torch.load(ranks.folder() / f"{kind}-{dtype}-{state_dtype}-0.pt")
    assert_identical(masters(model), start)
    assert (mezzo.stats(optimizer).loss_scale, mezzo.stats(optimizer).skipped_steps) == (512, 1)
    losses, norms = train(model, optimizer, [4, 5])
    assert mezzo.stats(optimizer).loss_scale == 1024
    assert losses == pytest.approx(history[0], rel=0.02)
    if distributed.get_world_size() == 2:
        assert_identical([(losses, norms), masters(model)], [history, end])


def is_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def named(function, *args, **kwargs):
    words = [getattr(a, "func", a) for a in (function, *args, *kwargs.values())]
    name = " ".join(getattr(word, "__name__", str(word)) for word in words)
    return name, functools.partial(function, *args, **kwargs)


TYPES = ("bf16", "fp16")
UNUSED = {"find_unused_parameters": True}
VIEWS = UNUSED | {"gradient_as_bucket_view": True}
RUNS = [
    (kind, *types)
    for kind in ("ddp", "fsdp")
    for types in [("bf16", None), ("fp16", None), ("bf16", "int8")]
]
LEVELS = {"ddp": ["O0", "O1", "O2", "O3"], "zero": ["O1", "O2", "O3"], "fsdp": ["O0", "O1", "O2"]}
FIRST = dict(
    [
        *(
            named(follows_one_process, kind, opt_level=level, dtype=dtype)
            for kind, levels in LEVELS.items()
            for level, dtype in itertools.product(levels, TYPES)
        ),
        *(
            named(follows_one_process, "ddp", ddp=options, dtype=dtype, grad_dtype=sums)
            for options, dtype, sums in itertools.product([UNUSED, VIEWS], TYPES, [None, "fp32"])
        ),
        *(named(follows_one_process, kind, NADAM, dtype="fp16") for kind in LEVELS),
        named(follows_one_process, "fsdp", ADAM, dtype="fp16", grad_dtype="fp32"),
        *(named(as_on_a_gpu, follows_one_process, kind, ADAM, dtype="fp16") for kind in LEVELS),
        named(as_on_a_gpu, different_scales_take_no_step_and_are_reported_when_the_check_is_read),
        named(unread_checks_give_the_same_run_with_one_all_reduce_each, "ddp"),
        named(unread_checks_give_the_same_run_with_one_all_reduce_each, "fsdp"),
        named(an_overflow_outside_the_wrapper_skips_everywhere),
        named(uneven_inputs_end_with_the_same_masters_and_scale),
        named(many_uses_sum_in_fp32),
        named(running_statistics_survive_an_overflow_on_one_rank),
        named(a_flattened_checkpoint_keeps_the_scale),
        named(fsdp_serves_ties_recomputation_and_ignored_weights),
        named(a_model_from_the_meta_device_is_never_whole_in_fp32),
        named(fsdp_gathers_by_policy),
        named(fsdp_sums_in_fp32_and_reduces_as_asked),
        named(follows_one_process, "hybrid", dtype="fp16"),
        named(what_cannot_work_is_refused),
        *(named(zero_resumes_bit_for_bit, state) for state in (None, "int8")),
        *(named(follows_one_process, kind, ADAM, state_dtype="int8") for kind in LEVELS),
        *(named(keeps_its_moments_in_8_bits, kind) for kind in LEVELS),
        named(an_own_step_rounds_the_moments_of_shards),
        named(a_flattened_checkpoint_keeps_8_bit_moments),
        *(named(resumes_bit_for_bit_from_rank_0_alone, *run) for run in RUNS),
        *(named(saves, *run) for run in RUNS),
    ]
)
LATER = dict(named(resumes, *run) for run in RUNS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def killed_run(folder):
    return ranks.launch(__file__, 2, folder, "first")


@pytest.mark.parametrize("name", FIRST)
def test_on_two_ranks(killed_run, name):
    ranks.require_passed(killed_run, name)


def test_a_killed_run_resumes_and_on_as_many_ranks_bit_for_bit(killed_run, folder):
    assert "SIGKILL" in killed_run[1]
    launched = ranks.run([sys.executable, __file__, folder, "later"], folder)
    for name, count in itertools.product(LATER, [2, 3]):
        ranks.require_passed(launched, f"{name} on {count}", count)


def test_a_run_of_two_ranks_resumes_on_one(killed_run, folder, monkeypatch):
    monkeypatch.setattr(ranks, "folder", lambda: folder)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        for case in LATER.values():
            case()
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("name", TYPES)
def test_the_distributed_layout_of_version_1_still_opens(name):
    """It holds an overflow, then three AdamW steps of 1e-3 from weights and gradients of 1."""
    stored = torch.load(FIXTURES / "distributed_v1.pt")[name]
    model, optimizer = prepared(Weight(torch.zeros(2)), dtype=name, loss_scale="dynamic")
    set_state_dict(model, optimizer, **stored)
    assert (mezzo.stats(optimizer).loss_scale, mezzo.stats(optimizer).skipped_steps) == (32768, 1)
    step(model(), optimizer)
    assert masters(model)["weight"].tolist() == pytest.approx([0.996] * 2, abs=1e-6)


if __name__ == "__main__":
    if sys.argv[2] == "first":
        ranks.serve(FIRST | dict([named(is_killed)]))
    else:
        ADAM(Net().parameters())  # The first optimizer imports much that the ranks then inherit.
        for size in (2, 3):
            ranks.fork(size, {f"{name} on {size}": case for name, case in LATER.items()})
