"""`diagnose` on pretrained flan-t5-small in fp16: its time, and how its policy does on new text."""

import argparse
import copy
import statistics
import sys
import warnings
from time import perf_counter

import torch
import transformers

import mezzo
from benchmarks.common import machine
from benchmarks.convert.onnx_inputs import sentences

REPOSITORY = "google/flan-t5-small"
BATCH = 8
TOLERANCE = 0.01
MOST_STEPS = 20


def batches(count):
    """The encoder reads the first half of each sentence, and the decoder learns the second."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    prose = [sentence.split() for sentence in sentences()]
    for start in range(0, count * BATCH, BATCH):
        rows = prose[start : start + BATCH]
        first = ["Continue: " + " ".join(words[: len(words) // 2]) for words in rows]
        second = [" ".join(words[len(words) // 2 :]) for words in rows]
        batch = tokenizer(first, text_target=second, padding=True, return_tensors="pt")
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        yield dict(batch, use_cache=False)


def timed(function):
    start = perf_counter()
    result = function()
    return perf_counter() - start, result


def errors(model, policy, batch):
    """Of the logits and of the gradients, in a real step without dropout."""
    plain, mixed = copy.deepcopy(model).eval(), copy.deepcopy(model).eval()
    optimizer = torch.optim.SGD(mixed.parameters(), lr=0)
    mezzo.initialize(mixed, optimizer, dtype="fp16", policy=policy, loss_scale=256)
    expected, actual = plain(**batch), mixed(**batch)
    expected.loss.backward()
    with mezzo.scale_loss(actual.loss, optimizer) as scaled:
        scaled.backward()
    pairs = [
        ([actual.logits], [expected.logits]),
        ([w.grad for w in mezzo.master_params(optimizer)], [w.grad for w in plain.parameters()]),
    ]
    flat = torch.nn.utils.parameters_to_vector
    return [
        ((flat(a) - flat(b)).double().norm() / flat(b).double().norm()).item() for a, b in pairs
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    warnings.filterwarnings("ignore", "PyTorch has no fast")
    print(machine.describe())
    model = transformers.T5ForConditionalGeneration.from_pretrained(REPOSITORY).train()
    batch, *others = batches(4)
    peer = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(peer.parameters(), lr=0, fused=True)

    def step():
        peer(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def diagnose():
        return mezzo.diagnose(model, lambda model: model(**batch).loss, dtype="fp16")

    step()
    met = []
    for seed in range(rounds):
        one_step = statistics.median(timed(step)[0] for _ in range(3))
        torch.manual_seed(seed)
        seconds, report = timed(diagnose)
        print(
            f"seed {seed}: {seconds / one_step:.1f} fp32 steps of {one_step:.2f} s, "
            f"{len(report.findings)} findings, error {report.error:.2%}, "
            f"{report.low_arithmetic:.0%} of the products in fp16"
        )
        is_cured = report.error <= TOLERANCE and report.low_arithmetic > 0.5
        met.append(is_cured and seconds <= MOST_STEPS * one_step)
    print(report)
    for other in others:
        logits, gradients = errors(model, report.policy, other)
        print(f"On another batch: logits off by {logits:.2%}, gradients by {gradients:.2%}")
    sys.exit(0 if all(met) else "a target is missed")


if __name__ == "__main__":
    main()
