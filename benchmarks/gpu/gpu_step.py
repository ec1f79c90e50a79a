"""A whole training step on a GPU: time and peak memory against torch.autocast with fused AdamW.

Each recipe lives in its own process, so that neither the memory nor the dispatcher of one counts
for another, and they take turns. On the CPU the models are tiny, and the figures mean nothing.
"""

import argparse
import contextlib
import dataclasses
import functools
import statistics
import sys
import time

import torch
import transformers as hf

import mezzo
from benchmarks.common import machine, turns
from mezzo.demo._training import peak_memory, reset_peak_memory

PEER = "autocast"
RECIPES = {"eager": [PEER, "O2", "O1"], "compiled": [PEER, "O2"]}
MICRO_BATCHES = (1, 4)
PASSES_PER_ROUND = 8
HEADER = (
    f"{'':<11}{'':<10}{'micro-batches':<15}{'':<10}{'ms':>8}{'speed':>8}{'range':>12}"
    f"{'MiB':>8}{'memory':>8}"
)


def tokens(model, rows, length):
    ids = torch.randint(model.config.vocab_size, (rows, length))
    return {"input_ids": ids, "labels": ids}


def gpt2(tiny):
    """The 124 million parameters of the smallest GPT-2."""
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 64} if tiny else {}
    config = hf.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes)
    model = hf.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model, tokens(model, 8, 4 if tiny else 1024)


def llama(tiny):
    """Eight of the blocks of Llama 3.2 1B, with Llama 2's vocabulary: 550 million parameters."""
    width = 64 if tiny else 2048
    config = hf.LlamaConfig(
        vocab_size=64 if tiny else 32_000,
        num_hidden_layers=1 if tiny else 8,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = hf.LlamaForCausalLM(config)
    return model, tokens(model, 2, 4 if tiny else 2048)


def resnet50(tiny):
    sizes = {"depths": [1], "hidden_sizes": [16], "embedding_size": 4} if tiny else {}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000, **sizes))
    rows, side = (2, 16) if tiny else (128, 224)
    pixels = torch.randn(rows, 3, side, side).contiguous(memory_format=torch.channels_last)
    batch = {"pixel_values": pixels, "labels": torch.randint(1000, (rows,))}
    return model.to(memory_format=torch.channels_last), batch


MODELS = {"GPT-2": gpt2, "Llama": llama, "ResNet-50": resnet50}


class AutocastLoop:
    def __init__(self, model, device):
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        self._weights = list(model.parameters())
        self._region = functools.partial(torch.autocast, device, torch.bfloat16)

    def backward(self, compute_loss):
        with self._region():
            loss = compute_loss()
        loss.backward()
        return loss.detach()

    def step(self):
        torch.nn.utils.clip_grad_norm_(self._weights, 1.0, foreach=True)
        self.optimizer.step()

    def skipped_steps(self):
        return 0


class MezzoLoop:
    def __init__(self, model, opt_level):
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
        mezzo.initialize(
            model, self.optimizer, opt_level=opt_level, dtype="bf16", max_grad_norm=1.0
        )

    def backward(self, compute_loss):
        loss = compute_loss()
        with mezzo.scale_loss(loss, self.optimizer) as scaled:
            scaled.backward()
        return loss.detach()

    def step(self):
        self.optimizer.step()

    def skipped_steps(self):
        return mezzo.stats(self.optimizer).skipped_steps


@dataclasses.dataclass(frozen=True)
class Round:
    seconds: float  # For each step.
    peak_bytes: int


class Trainee:
    """With a backend it compiles as it starts, so that all trainees do that at the same time."""

    def __init__(self, model_name, recipe, device, backend):
        torch.manual_seed(0)
        self._on_gpu = device == "cuda"
        with torch.device(device):
            model, self._batch = MODELS[model_name](tiny=not self._on_gpu)
        self._loop = AutocastLoop(model, device) if recipe == PEER else MezzoLoop(model, recipe)
        self._model = torch.compile(model, backend=backend, dynamic=False) if backend else model
        if backend:
            self._backward(1)
            self._loop.optimizer.zero_grad()
        torch.cuda.empty_cache()  # The others need the room until this one's turn comes.

    def _backward(self, micro_batches):
        return self._loop.backward(lambda: self._model(**self._batch).loss / micro_batches)

    def _wait(self):
        if self._on_gpu:
            torch.cuda.synchronize()

    def run_round(self, micro_batches):
        """Several steps in a row, so that the host runs ahead of the GPU as it does in training."""
        steps = PASSES_PER_ROUND // micro_batches
        (torch.cuda.reset_peak_memory_stats if self._on_gpu else reset_peak_memory)()
        self._wait()
        start = time.perf_counter()
        for _ in range(steps):
            for _ in range(micro_batches):
                loss = self._backward(micro_batches)
            self._loop.step()
            self._loop.optimizer.zero_grad()
        self._wait()
        seconds = (time.perf_counter() - start) / steps
        peak = torch.cuda.max_memory_allocated() if self._on_gpu else peak_memory()
        if not loss.isfinite() or self._loop.skipped_steps():
            raise RuntimeError("training overflowed, so this time is not that of whole steps")
        return Round(seconds, peak)


def cells(rounds, peers_rounds):
    speeds = [peer.seconds / own.seconds for own, peer in zip(rounds, peers_rounds, strict=True)]
    peak, peers_peak = (max(r.peak_bytes for r in each) for each in (rounds, peers_rounds))
    return (
        f"{statistics.median(r.seconds for r in rounds) * 1e3:8.1f}"
        f"{statistics.median(speeds):8.2f}{f'{min(speeds):.2f}-{max(speeds):.2f}':>12}"
        f"{peak / 2**20:8.0f}{peak / peers_peak:8.2f}"
    )


def measure(label, trainees, rounds):
    for micro_batches in MICRO_BATCHES:
        turns.take_turns(trainees, 1, "run_round", micro_batches)
        results = turns.take_turns(trainees, rounds, "run_round", micro_batches)
        for recipe, own in results.items():
            print(f"{label}{micro_batches:<15}{recipe:<10}{cells(own, results[PEER])}", flush=True)


def succeeds(label, action, *arguments):
    """A trainee that fails has printed why, and the other models still get their turn."""
    try:
        action(*arguments)
    except (EOFError, ConnectionError):
        print(f"{label}failed", flush=True)
        return False
    return True


def measure_all(teams, rounds):
    """Nothing is timed before all have started. Returns whether every model was measured."""
    passed = {label: succeeds(label, turns.started, team) for label, team in teams.items()}
    for label, team in teams.items():
        if passed[label] and rounds:
            passed[label] = succeeds(label, measure, label, team, rounds)
        for trainee in team.values():
            with contextlib.suppress(ConnectionError):
                trainee.close()
    return all(passed.values())


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=RECIPES)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    parser.add_argument("--rounds", type=int, default=5, help="0 only fills the compiler's caches")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu tries the script on tiny models")
    return arguments


def describe(device):
    if device == "cpu":
        return f"No GPU: tiny models, whose figures mean nothing. {machine.describe()}"
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def main():
    arguments = parse_arguments()
    turns.PAUSE = 0  # A GPU that idles lowers its clock.
    backend = arguments.backend if arguments.mode == "compiled" else None
    print(describe(arguments.device))
    print(f"bf16, medians of {arguments.rounds} interleaved rounds. Ratios are to {PEER}.")
    print(HEADER, flush=True)
    teams = {
        f"{model:<11}{arguments.mode:<10}": {
            recipe: turns.Remote(Trainee, model, recipe, arguments.device, backend)
            for recipe in RECIPES[arguments.mode]
        }
        for model in arguments.models
    }
    sys.exit(0 if measure_all(teams, arguments.rounds) else 1)


if __name__ == "__main__":
    main()
