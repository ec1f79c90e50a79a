"""What the kit runs, in which order, and by when."""

import dataclasses
import os
import sys

SECONDS = 530
# It starts a program even if the copy to this machine has lost the permission to.
LOADER = "/lib64/ld-linux-x86-64.so.2"


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    command: tuple[str, ...]
    is_benchmark: bool = False


@dataclasses.dataclass(frozen=True)
class Wave:
    """Stages that run at the same time. What time one wave leaves goes to the next."""

    deadline: int  # In seconds after the kit's start.
    stages: tuple[Stage, ...]


def _pytest(*arguments: str) -> tuple[str, ...]:
    return (sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short", *arguments)


def _benchmark(name: str, device: str, *arguments: str) -> tuple[str, ...]:
    return (sys.executable, "-m", f"benchmarks.gpu.{name}", *arguments, f"--device={device}")


def waves(device: str) -> list[Wave]:
    workers = min(len(os.sched_getaffinity(0)), 6)
    in_parallel = ("-p", "xdist.plugin", f"--numprocesses={workers}", "--dist=worksteal")
    compiled = _benchmark("gpu_step", device, "compiled")
    warm_up = (*compiled, "--rounds=0")
    if device == "cpu":  # Inductor's C++ would take all the time, and aot_eager keeps no cache.
        compiled += ("--backend=aot_eager",)
        warm_up += ("--backend=aot_eager", "--models=GPT-2")
    untimed = (
        Stage("kernels", (LOADER, "./kernel_test")),
        Stage("training", _pytest(*in_parallel, f"--device={device}", "tests/python")),
        Stage(
            "distributed",
            _pytest("--verbose", "tests/python/parallel/test_distributed_one_rank.py"),
        ),
        Stage("warm-up", warm_up),
    )
    timed = {
        370: Stage("eager", _benchmark("gpu_step", device, "eager"), is_benchmark=True),
        495: Stage("compiled", compiled, is_benchmark=True),
        SECONDS: Stage("host-time", _benchmark("host_time", device), is_benchmark=True),
    }
    return [Wave(270, untimed), *(Wave(deadline, (stage,)) for deadline, stage in timed.items())]


def select(device: str, names: list[str] | None) -> list[Wave]:
    """The last wave that is left may use all the time."""
    chosen = [
        Wave(wave.deadline, stages)
        for wave in waves(device)
        if (stages := tuple(stage for stage in wave.stages if not names or stage.name in names))
    ]
    return [*chosen[:-1], Wave(SECONDS, chosen[-1].stages)]
