"""Tiny language models for the trainers' tests."""

import gc
import itertools

import pytest
import torch
import transformers as hf

import mezzo
from toys import relative_error

TOKENS = (torch.arange(16)[:, None] * 5 + torch.arange(10) * 3) % 48
EXAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]
SIZES = {"vocab_size": 48, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

# Lightning's advice on workers and the like, and its use of what torch has deprecated.
IGNORE_LIGHTNING = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:.*LeafSpec.*is deprecated",
)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each `Trainer.train` collects garbage, which otherwise takes longer than the training."""
    gc.freeze()
    yield
    gc.unfreeze()


def gpt2(dropout=0.0, kind=hf.GPT2LMHeadModel):
    """Its embeddings are tied."""
    torch.manual_seed(0)
    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
    special = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    return kind(hf.GPT2Config(**SIZES, **rates, **special, n_positions=16))


def t5():
    torch.manual_seed(0)
    shape = {"d_kv": 8, "d_ff": 64, "num_decoder_layers": 1, "dropout_rate": 0.0}
    return hf.T5ForConditionalGeneration(hf.T5Config(**SIZES, **shape, decoder_start_token_id=0))


def flat(model):
    return torch.cat([weight.flatten() for weight in mezzo.fp32_state_dict(model).values()])


def error_of_change(model, expected, start):
    return relative_error(flat(model) - flat(start), flat(expected) - flat(start))


def overflow_in(passes, weight):
    """Makes the weight's gradient infinite in these backward passes, counted from 0."""
    count = itertools.count()
    weight.register_hook(lambda gradient: gradient + torch.inf if next(count) in passes else None)
