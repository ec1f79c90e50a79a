"""A step on two ranks under DDP and FSDP2 against the peer, and FSDP2's memory for each rank.

The peer is PyTorch's own mixed precision on a CPU with bf16 arithmetic, and fp32 on one without.
Each recipe has ranks of its own, with one thread each, and the recipes take turns step by step.
"""

import argparse
import concurrent.futures
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import mezzo
from benchmarks.common import machine
from benchmarks.common.turns import Remote, speedup, take_turns
from mezzo.demo._training import peak_memory, reset_peak_memory

WIDTH, LAYERS, VOCABULARY, LENGTH = 768, 4, 8192, 128


def make_model():
    layers = (
        nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0, "gelu", batch_first=True)
        for _ in range(LAYERS)
    )
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))


def make_sharded(policy):
    with torch.device("meta"):
        model = make_model()
    for module in [*model, model]:
        fully_shard(module, mp_policy=policy)
    for weight in model.to_empty(device="cpu").parameters():
        weight.detach().to_local().normal_(std=0.02)
    return model


class Rank:
    def __init__(self, meeting, rank, count, engine, recipe):
        warnings.filterwarnings("ignore", "FSDP2-wrapped module")
        torch.set_num_threads(1)
        distributed.init_process_group("gloo", meeting, rank=rank, world_size=count)
        torch.optim.AdamW(nn.Linear(1, 1).parameters()).step()  # Sets off imports.
        self._baseline = reset_peak_memory()
        self._is_mezzo = recipe == "mezzo"
        self._autocasts = (engine, recipe) == ("DDP", "torch bf16")
        policy = MixedPrecisionPolicy(torch.bfloat16 if recipe == "torch bf16" else None)
        model = make_model() if engine == "DDP" else make_sharded(policy)
        self._optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        if self._is_mezzo:
            mezzo.initialize(model, self._optimizer, max_grad_norm=1.0)
        if engine == "DDP":
            model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        self._model = model

    def seconds(self, rows):
        tokens = torch.randint(VOCABULARY, (rows, LENGTH))
        distributed.barrier()
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=self._autocasts):
            logits = self._model(tokens)
        nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten()).backward()
        if not self._is_mezzo:
            nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        assert not (self._is_mezzo and mezzo.stats(self._optimizer).skipped)
        return time.perf_counter() - start

    def peak_memory(self):
        return peak_memory() - self._baseline


class Job:
    """Ranks that are called together. The slowest or largest one counts."""

    def __init__(self, folder, count, engine, recipe):
        meeting = Path(tempfile.mkdtemp(dir=folder), "meeting").as_uri()
        self._ranks = [Remote(Rank, meeting, rank, count, engine, recipe) for rank in range(count)]
        for rank in self._ranks:
            rank.wait()

    def call(self, *message):
        with concurrent.futures.ThreadPoolExecutor(len(self._ranks)) as threads:
            return max(threads.map(lambda rank: rank.call(*message), self._ranks))

    def close(self):
        for rank in self._ranks:
            rank.close()


def compare(folder, engine, count, recipes, rows, rounds):
    jobs = {recipe: Job(folder, count, engine, recipe) for recipe in recipes}
    take_turns(jobs, 2, "seconds", rows)  # DDP rebuilds its buckets in the second step.
    times = take_turns(jobs, rounds, "seconds", rows)
    for recipe, job in jobs.items():
        speed = f"{' ':16}"
        if rounds:
            ratio = speedup(times[recipe], times[recipes[0]])
            speed = f"{statistics.median(times[recipe]) * 1e3:8.0f}{ratio:8.2f}"
        memory = job.call("peak_memory") / 2**20
        print(f"{engine:<7}{count:<7}{recipe:<12}{speed}{memory:14.0f}", flush=True)
        job.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4, help=f"of {LENGTH} tokens, for each rank")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ranks", nargs="*", type=int, default=[1, 4], help="also, for memory")
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    peer = "torch bf16" if machine.is_native() else "fp32"
    print(machine.describe())
    print(f"Medians of {arguments.rounds} interleaved steps. Memory is the peak beyond imports.")
    print(f"{'':<7}{'ranks':<7}{'':<12}{'ms':>8}{'x peer':>8}{'MiB per rank':>14}")
    with tempfile.TemporaryDirectory() as folder:
        for engine in ("DDP", "FSDP2"):
            compare(folder, engine, 2, [peer, "mezzo"], arguments.rows, arguments.rounds)
        for count in arguments.ranks:
            compare(folder, "FSDP2", count, ["mezzo"], arguments.rows, 0)


if __name__ == "__main__":
    main()
