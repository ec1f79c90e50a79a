"""distilgpt2, fine-tuned on Python's language reference by each trainer: the held-out loss.

Each result is saved, opened with plain `from_pretrained`, and judged in fp32. The runs have no
dropout, whose masks would differ between the modes and hide what precision does.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import torch
import transformers as hf

from benchmarks.common import machine
from benchmarks.train.trainer_loops import LOOPS, Job, quiet
from benchmarks.train.training_accuracy import DISTILGPT2, tokens

MODES = {"fp32": None, "bf16": {"dtype": "bf16"}, "fp16": {"dtype": "fp16"}}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
BATCH = 2


@torch.no_grad()
def held_out_loss(source):
    model = hf.AutoModelForCausalLM.from_pretrained(source)
    rows = tokens()[1][:32]
    return sum(model(part, labels=part).loss.item() * len(part) for part in rows.split(8)) / len(
        rows
    )


def fine_tuned_loss(loop, mode, steps):
    training = tokens()[0]
    chosen = torch.randint(len(training), (steps * BATCH,), generator=torch.manual_seed(0))
    model = hf.AutoModelForCausalLM.from_pretrained(DISTILGPT2, **NO_DROPOUT)
    adamw = functools.partial(torch.optim.AdamW, fused=True)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(model, training[chosen], Path(folder), MODES[mode], batch=BATCH)
        job.optimizer_type = adamw
        LOOPS[loop](job)
        model.save_pretrained(folder)
        return held_out_loss(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    quiet()
    print(machine.describe())
    print(f"{'pretrained':<18}{held_out_loss(DISTILGPT2):9.4f}")
    for loop in arguments.trainers:
        losses = {}
        for mode in sorted(arguments.modes, key=list(MODES).index):
            losses[mode] = fine_tuned_loss(loop, mode, arguments.steps)
            gap = f"{losses[mode] / losses['fp32'] - 1:+9.2%}" if "fp32" in losses else ""
            print(f"{loop:<12}{mode:<6}{losses[mode]:9.4f}{gap}", flush=True)


if __name__ == "__main__":
    main()
