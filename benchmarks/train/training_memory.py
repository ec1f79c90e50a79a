"""Peak memory at O2 where activations dominate, and over many steps of varying length."""

import argparse
import statistics
import warnings

import torch
import transformers as hf

from benchmarks.common import machine
from benchmarks.common.turns import Remote
from benchmarks.train.models import ALL_MODELS, MODELS
from benchmarks.train.trainee import RECIPES, Trainee, make_step
from mezzo.demo._training import peak_memory, reset_peak_memory


def large_batch_peak(model, recipe, scale):
    trainee = Remote(Trainee, model, RECIPES[recipe])
    trainee.wait()
    trainee.call("seconds", 1)  # Makes the optimizer's state.
    trainee.call("seconds", scale)
    peak = trainee.call("peak_memory")
    trainee.close()
    return peak / 2**20


def print_large_batches(models, scale):
    print(f"{f'{scale}x batch':<16}{'fp32 MiB':>10}{'O2 bf16':>10}{'ratio':>8}")
    ratios = []
    for model in models:
        fp32, ours = (large_batch_peak(model, recipe, scale) for recipe in ("fp32", "O2 bf16"))
        ratios.append(ours / fp32)
        print(f"{model:<16}{fp32:10.0f}{ours:10.0f}{ratios[-1]:8.2f}", flush=True)
    print(f"{'geometric mean':<36}{statistics.geometric_mean(ratios):8.2f}")


def print_varying_lengths(steps=1000, period=100):
    config = hf.GPT2Config(
        vocab_size=8192, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    )
    model = hf.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    baseline = reset_peak_memory()
    step = make_step(model, RECIPES["O2 bf16"])
    print(f"A small GPT-2 on 4 rows of 16 to 256 tokens: the peak MiB of each {period} steps")
    for _ in range(steps // period):
        reset_peak_memory()
        for length in torch.randint(16, 257, (period,)):
            tokens = torch.randint(config.vocab_size, (4, length))
            step({"input_ids": tokens, "labels": tokens})
        print(f"{(peak_memory() - baseline) / 2**20:6.0f}", end="", flush=True)
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ALL_MODELS, default=list(MODELS))
    parser.add_argument("--scale", type=int, default=16)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "PyTorch has no fast")
    torch.manual_seed(0)
    print(machine.describe())
    print_large_batches(arguments.models, arguments.scale)
    print_varying_lengths()


if __name__ == "__main__":
    main()
