"""The cache of CPU memory belongs to the process, so most of these run in one of their own."""

import textwrap

import pytest
import torch

import mezzo
from toys import run_python

PRELUDE = """
import resource, torch, mezzo

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() / 2**20

def kept_of_a_freed_tensor():
    before = resident()
    torch.ones(200 << 20, dtype=torch.uint8)
    return resident() - before

def turn_on():
    mezzo.initialize(torch.nn.Linear(2, 2), opt_level="O0")
"""


def run(code):
    run_python(PRELUDE + textwrap.dedent(code))


def test_memory_is_kept_only_once_mezzo_is_on_and_until_it_is_released_or_disabled():
    run("""
        mezzo.allocator.release()
        assert kept_of_a_freed_tensor() < 20
        turn_on()
        start = resident()
        assert kept_of_a_freed_tensor() > 180
        assert kept_of_a_freed_tensor() < 20
        mezzo.allocator.release()
        assert resident() < start + 20
        assert kept_of_a_freed_tensor() > 180
        alive = torch.ones(100 << 20, dtype=torch.uint8)
        mezzo.allocator.disable()
        assert alive.min() == 1
        del alive
        assert resident() < start + 20
        assert kept_of_a_freed_tensor() < 20
    """)


def test_it_can_be_disabled_before_it_starts():
    run("""
        mezzo.allocator.disable()
        turn_on()
        assert kept_of_a_freed_tensor() < 20
    """)


def test_a_limit_on_addresses_leaves_it_off():
    run("""
        resource.setrlimit(resource.RLIMIT_AS, (1 << 40, 1 << 40))
        turn_on()
        assert kept_of_a_freed_tensor() < 20
    """)


@pytest.fixture
def _turned_on():
    with mezzo.autocast("bf16"):
        pass


@pytest.mark.usefixtures("_turned_on")
def test_a_tensor_beyond_the_machines_memory_gets_pytorchs_own_error():
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        torch.empty(1 << 50)


@pytest.mark.usefixtures("_turned_on")
def test_the_profiler_still_sees_the_memory():
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        torch.empty(1 << 20)
    assert max(event.cpu_memory_usage for event in profile.events()) == 4 << 20


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.usefixtures("_turned_on")
def test_tensors_grow_are_shared_and_cross_a_fork():
    rows = torch.arange(4.0).resize_(1 << 20)[:4].view(4, 1).repeat(1, 1 << 16)
    loader = torch.utils.data.DataLoader(rows, 2, num_workers=1, collate_fn=sum)
    assert [batch.unique().tolist() for batch in loader] == [[1], [5]]
    assert rows.share_memory_().mean(1).tolist() == [0, 1, 2, 3]


def test_release_also_gives_back_what_lies_between_small_tensors_and_what_kernels_used():
    run("""
        query, keys = torch.ones(1, 1, 132, 8, requires_grad=True), torch.ones(1, 1, 100_000, 8)

        def attend(keys):
            with mezzo.autocast("fp16"):
                torch.nn.functional.scaled_dot_product_attention(query, keys, keys).sum().backward()

        attend(keys[:, :, :1000])
        start = resident()
        attend(keys)
        small = [(torch.ones(1 << 14), torch.ones(1 << 19)) for _ in range(100)]
        small = [first for first, _ in small]
        mezzo.allocator.release()
        assert resident() < start + 40
        assert all(tensor.min() == 1 for tensor in small)
    """)
