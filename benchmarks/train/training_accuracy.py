"""Real work under each recipe: the mean held-out result of several seeds, against fp32's.

distilgpt2 is fine-tuned on Python's language reference and judged by its loss. A small CNN learns
Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) and is judged by its accuracy on the test set.
"""

import argparse
import functools
import gzip
import statistics
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import mezzo
from benchmarks.common import machine
from mezzo.demo._gpt import read_text

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
DISTILGPT2 = "distilbert/distilgpt2"
RECIPES = ["fp32", "O1 bf16", "O2 bf16", "O2 bf16 int8", "O2 fp16", "O3 bf16"]


def train(model, recipe, peak_lr, losses, steps):
    """AdamW with clipping and a rate that falls to zero. `losses` makes each step's loss."""
    optimizer = torch.optim.AdamW(model.parameters(), peak_lr, fused=recipe == "fp32")
    if recipe != "fp32":
        settings = dict(zip(("opt_level", "dtype", "state_dtype"), recipe.split(), strict=False))
        mezzo.initialize(model, optimizer, max_grad_norm=1.0, **settings)
    model.train()
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = peak_lr * (1 - step / steps)
        if recipe == "fp32":
            losses().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        else:
            with mezzo.scale_loss(losses(), optimizer) as scaled:
                scaled.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()


@functools.cache
def tokens():
    tokenizer = hf.AutoTokenizer.from_pretrained(DISTILGPT2)
    ids = torch.tensor(tokenizer(" ".join(read_text(None).decode().split())).input_ids)
    cut = len(ids) * 19 // 20
    return ids[:cut].unfold(0, 64, 1), ids[cut:].unfold(0, 64, 64)


def distilgpt2(recipe, order, steps=300):
    training, held_out = tokens()
    model = hf.AutoModelForCausalLM.from_pretrained(DISTILGPT2, dtype=torch.float32)

    def loss(batch):
        return model(batch, labels=batch, use_cache=False).loss

    def next_loss():
        return loss(training[torch.randint(len(training), (2,), generator=order)])

    train(model, recipe, 1e-4, next_loss, steps)
    with torch.no_grad():
        return sum(loss(batch).item() * len(batch) for batch in held_out.split(8)) / len(held_out)


@functools.cache
def images(part):
    def read(name, header):
        data = gzip.decompress((FASHION_MNIST / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data[header:]), dtype=torch.uint8)

    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def cnn(recipe, order, steps=600):
    def stage(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs), nn.ReLU()

    model = nn.Sequential(
        *(*stage(1, 16), nn.MaxPool2d(2), *stage(16, 32), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Dropout(0.2), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    pixels, labels = images("train")

    def next_loss():
        chosen = torch.randint(len(labels), (64,), generator=order)
        return F.cross_entropy(model(pixels[chosen]), labels[chosen])

    train(model, recipe, 3e-3, next_loss, steps)
    test_pixels, answers = images("t10k")
    with torch.no_grad():
        guesses = torch.cat([model(batch).argmax(1) for batch in test_pixels.split(500)])
    return guesses.eq(answers).double().mean().item()


TASKS = {"distilgpt2": distilgpt2, "CNN": cnn}


def result(task, recipe, seed):
    torch.manual_seed(seed)
    return TASKS[task](recipe, torch.Generator().manual_seed(seed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    usual = ["fp32", "O2 bf16", "O2 bf16 int8"]
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=usual)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if "CNN" in arguments.tasks and not FASHION_MNIST.is_dir():
        parser.error(f"{FASHION_MNIST} is missing; install Debian's dataset-fashion-mnist")
    warnings.filterwarnings("ignore", "PyTorch has no fast")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    seeds = range(arguments.seeds)
    print(machine.describe())
    print(f"{'':<26}{''.join(f'seed {s}'.rjust(9) for s in seeds)}{'mean':>9}{'to fp32':>9}")
    for task in arguments.tasks:
        means = {}
        for recipe in sorted(arguments.recipes, key=RECIPES.index):
            results = [result(task, recipe, seed) for seed in seeds]
            means[recipe] = statistics.fmean(results)
            gap = f"{means[recipe] / means['fp32'] - 1:+9.2%}" if "fp32" in means else ""
            cells = "".join(f"{value:9.4f}" for value in [*results, means[recipe]])
            print(f"{task:<12}{recipe:<14}{cells}{gap}", flush=True)


if __name__ == "__main__":
    main()
