"""Runs the cases of a module on several ranks under torchrun, all in one launch."""

import json
import os
import socket
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from torch import distributed

from toys import REPOSITORY


def launch(script, count, folder, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", script, folder, *arguments]
    return run(command, folder)


def run(command, folder):
    """For each case that was finished, "ok" or a traceback from each rank; and the log."""
    folders = [str(Path(__file__).parent), str(REPOSITORY), os.getenv("PYTHONPATH")]
    path = os.pathsep.join(filter(None, folders))
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | settings, timeout=300
    )
    outcomes = {}
    for path in Path(folder).glob("*.outcomes"):
        for name, outcome in map(json.loads, path.read_text().splitlines()):
            outcomes.setdefault(name, []).append(outcome)
        path.unlink()
    return outcomes, result.stderr


def require_passed(launched, name, count=2):
    outcomes, log = launched
    assert outcomes.get(name) == ["ok"] * count, "\n".join(outcomes.get(name, [log]))


def fork(count, cases):
    """In place of torchrun, whose ranks would each import torch."""

    def main(rank):
        meeting = (folder() / f"meeting-of-{count}").as_uri()
        serve(cases, init_method=meeting, rank=rank, world_size=count)

    torch.multiprocessing.start_processes(main, nprocs=count, start_method="fork")


def serve(cases, **group):
    distributed.init_process_group("gloo", timeout=distributed.default_pg_timeout / 60, **group)
    warnings.filterwarnings("error", module="mezzo|__main__|toys")
    warnings.filterwarnings("ignore", "PyTorch has no fast|FSDP2-wrapped")
    for name, case in cases.items():
        outcome = "ok"
        try:
            case()
        except (Exception, pytest.fail.Exception):
            outcome = traceback.format_exc()
        with (folder() / f"{distributed.get_rank()}.outcomes").open("a") as file:
            print(json.dumps([name, outcome]), file=file)
        distributed.barrier()


def device():
    return "cuda" if distributed.get_backend() == "nccl" else "cpu"


def folder():
    return Path(sys.argv[1])


def require_same_everywhere(value):
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    torch.testing.assert_close(value, values[0], rtol=0, atol=0)
