"""Objects that each live in a process of their own, and take turns."""

import multiprocessing
import os
import statistics
import time
import warnings
from unittest import mock

# Keeps glibc from giving large blocks back, and so from faulting them in again.
TUNED_MALLOC = "glibc.malloc.trim_threshold=8000000000:glibc.malloc.mmap_max=0"
# OpenMP's threads spin for 200 ms after their work, and would slow the next process down.
PAUSE = 0.25


def _serve(pipe, kind, arguments):
    warnings.filterwarnings("ignore", "PyTorch has no fast")
    subject = kind(*arguments)
    pipe.send(None)
    for method, values in iter(pipe.recv, None):
        pipe.send(getattr(subject, method)(*values))


class Remote:
    """`kind(*arguments)` in a new process."""

    def __init__(self, kind, *arguments, tuned=False):
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, kind, arguments), daemon=True)
        # The second keeps the profiler from logging each start.
        settings = {"GLIBC_TUNABLES": TUNED_MALLOC if tuned else "", "KINETO_LOG_LEVEL": "6"}
        with mock.patch.dict(os.environ, settings):
            self._process.start()
        far_end.close()

    def wait(self):
        self._pipe.recv()

    def call(self, method, *values):
        time.sleep(PAUSE)
        self._pipe.send((method, values))
        return self._pipe.recv()

    def close(self):
        self._pipe.send(None)
        self._process.join()


def started(remotes):
    for remote in remotes.values():
        remote.wait()
    return remotes


def take_turns(remotes, rounds, method, *values):
    """Each remote's results, one from each round."""
    results = {name: [] for name in remotes}
    for _ in range(rounds):
        for name, remote in remotes.items():
            results[name].append(remote.call(method, *values))
    return results


def speedup(times, reference):
    """The median over the rounds, each of which saw one state of the machine."""
    return statistics.median(theirs / ours for ours, theirs in zip(times, reference, strict=True))
