"""The cache of CPU memory belongs to the process, so most of these run in one of their own."""

import textwrap

import pytest
import torch

import mezzo
from toys import run_python

PRELUDE = """
import os, resource, traceback, numpy, torch, mezzo

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() / 2**20

def kept_of_a_freed_tensor():
    before = resident()
    torch.ones(200 << 20, dtype=torch.uint8)
    return resident() - before

def turn_on():
    mezzo.initialize(torch.nn.Linear(2, 2), opt_level="O0")

def megabytes(count, value=1):
    return torch.full([count << 20], value, dtype=torch.uint8)

def status(field):
    return next(int(x.split()[1]) for x in open("/proc/self/status") if x.startswith(field)) >> 10

def limit(name, megabytes):
    kind = getattr(resource, name)
    resource.setrlimit(kind, (megabytes << 20 if megabytes else -1, resource.getrlimit(kind)[1]))

def in_a_child(work):
    if (child := os.fork()) == 0:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def faults_of(work):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    work()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

torch.set_num_threads(1)  # Threads take addresses, and do not cross a fork.
"""
# Each limit, and what it counts.
LIMITS = pytest.mark.parametrize(
    ("name", "field"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")]
)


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


@LIMITS
def test_a_limit_leaves_it_off_for_as_long_as_it_holds(name, field):
    run(f"""
        limit("{name}", status("{field}") + 600)
        turn_on()
        assert kept_of_a_freed_tensor() < 20
        megabytes(400)
        numpy.ones(400 << 20, numpy.uint8)
        limit("{name}", None)
        turn_on()
        assert kept_of_a_freed_tensor() > 180
    """)


@LIMITS
def test_under_a_later_limit_there_is_as_much_room_as_in_plain_pytorch(name, field):
    run(f"""
        most = status("{field}") + 600
        turn_on()

        def with_nothing_cached():
            limit("{name}", most)
            numpy.ones(400 << 20, numpy.uint8)
            megabytes(400)
            numpy.ones(400 << 20, numpy.uint8)

        def with_a_tensor_from_before():
            early = megabytes(400)
            limit("{name}", most)
            del early
            numpy.ones(400 << 20, numpy.uint8)

        def with_a_gap_that_is_too_small():
            early, after = megabytes(300), megabytes(1, 2)
            del early
            limit("{name}", most)
            assert megabytes(400).min() == 1 and after.min() == 2
            numpy.ones(400 << 20, numpy.uint8)

        for work in (with_nothing_cached, with_a_tensor_from_before, with_a_gap_that_is_too_small):
            in_a_child(lambda: (turn_on(), work()))
    """)


@LIMITS
def test_running_out_of_memory_is_pytorchs_error_and_the_process_goes_on(name, field):
    run(f"""
        turn_on()
        weight, hoard = megabytes(1, 7), []
        limit("{name}", status("{field}") + 300)
        try:
            while len(hoard) < 100:
                hoard.append(megabytes(8))
        except RuntimeError as error:
            assert "can't allocate memory" in str(error)
        assert 32 <= len(hoard) <= 40, len(hoard)
        hoard.clear()
        numpy.ones(250 << 20, numpy.uint8)
        assert megabytes(250).min() == 1 and weight.min() == 7
    """)


def test_a_child_gets_the_tensors_but_not_the_memory_that_is_kept():
    run("""
        turn_on()
        start = status("RssAnon")
        alive = [(megabytes(1, i), megabytes(20)) for i in range(10)]
        alive = [first for first, _ in alive]
        assert status("RssAnon") > start + 190

        def child():
            assert status("RssAnon") < start + 30
            megabytes(100, 99)
            assert [tensor.unique().item() for tensor in alive] == list(range(10))
            alive[0].fill_(99)
            alive.clear()

        in_a_child(child)
        assert [tensor.unique().item() for tensor in alive] == list(range(10))
        reused = megabytes(19, 5)
        in_a_child(lambda: os._exit(reused.unique().item() - 5))
    """)


def test_a_fork_does_not_make_the_parent_fault_in_what_it_has_kept():
    run("""
        turn_on()
        megabytes(800)
        in_a_child(lambda: None)
        megabytes(1)
        assert faults_of(lambda: megabytes(800)) < 100  # Of 400 huge pages.
    """)


def test_a_child_keeps_memory_only_once_it_uses_mezzo_itself():
    run("""
        turn_on()
        inherited = [megabytes(200)]

        def child():
            start = resident()
            inherited.clear()
            assert resident() < start - 180
            assert kept_of_a_freed_tensor() < 20
            with mezzo.autocast("bf16"):
                pass
            assert kept_of_a_freed_tensor() > 180

        in_a_child(child)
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
