"""What a model in torch needs to be exported. The models themselves are in `recipes/`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH = {0: "batch"}


@dataclass
class Recipe:
    model: torch.nn.Module
    run: Callable  # From the model and a sample to a tuple of outputs.
    samples: list  # The first is traced, so none of its open axes may have size 1.
    axes: dict  # The open axes of each input...
    outputs: dict  # ...and of each output.
    exporter: str = "torchscript"
    published: str | None = None  # A file to take in place of an export.


def fields(*names, **options):
    """A recipe's `run` that picks these outputs of a model from transformers."""

    def run(model, sample):
        output = model(**sample, **options)
        return tuple(output[name] for name in names)

    return run


def train(model, loss_of_step, steps, learning_rate):
    """A short training, for a model that has no published weights."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], learning_rate)
    for _ in range(steps):
        with torch.enable_grad():
            loss = loss_of_step()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"trained to a loss of {loss.item():.2f}")
