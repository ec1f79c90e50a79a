"""Runs a test in a process of its own, for what cannot be undone, such as `mezzo.amp.install`.

Each is forked from one server, which has paid for the imports.
"""

import concurrent.futures
import contextlib
import functools
import importlib
import multiprocessing
import os
import sys
import traceback
import warnings
from unittest import mock

import pytest
import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_IMPORTS = ["torch._dynamo", "pytest", "mezzo.amp._installing"]


def _run(module, name, arguments):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="torch")
    warnings.filterwarnings("ignore", "PyTorch has no fast")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        return getattr(importlib.import_module(module), name).__wrapped__(
            *arguments[0], **arguments[1]
        ), None
    except (Exception, pytest.fail.Exception):
        return None, traceback.format_exc()


def join_one_rank(device):
    """gloo cannot reach the simulated GPU, but torch's group of threads can."""
    is_simulated = device == "cuda" and "simulated_cuda" in sys.modules
    if is_simulated:
        importlib.import_module("torch.testing._internal.distributed.multi_threaded_pg")
        # A torch without CUDA has no timer for DDP's log.
        torch.distributed.Logger.set_runtime_stats_and_log = lambda _: None
    group = {"store": torch.distributed.HashStore(), "rank": 0, "world_size": 1}
    torch.distributed.init_process_group("threaded" if is_simulated else "gloo", **group)


def apart(function):
    @functools.wraps(function)
    def in_a_process(*args, **kwargs):
        _CONTEXT.set_forkserver_preload([*{"simulated_cuda"} & sys.modules.keys(), *_IMPORTS])
        with contextlib.ExitStack() as exits:
            exits.enter_context(mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)))
            pool = exits.enter_context(concurrent.futures.ProcessPoolExecutor(1, _CONTEXT))
            job = pool.submit(_run, function.__module__, function.__name__, (args, kwargs))
            result, failure = job.result()
        assert failure is None, failure
        return result

    return in_a_process
