"""The models that the provider is measured on, and what each is fed.

This imports no runtime and no torch, so that it adds nothing to a process's memory.

Example:
    case = CASES["smollm2-decoder"]
    session = onnxruntime.InferenceSession(case.path())
    outputs = session.run(None, case.feed())
    for _ in range(NEW_TOKENS if case.decodes else 0):
        outputs = session.run(None, case.next_feed(outputs))
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.convert import onnx_models

PROMPT = 32
NEW_TOKENS = 32
CACHE_PREFIX = "past_key_values."


def _samples(model):
    for path in sorted((onnx_models.folder(model) / "data").iterdir()):
        with np.load(path) as sample:
            yield dict(sample)


def sample(model):
    """The last of the model's samples, since the first may be a larger batch."""
    *_, last = _samples(model)
    return last


@functools.cache
def _text(model):
    """The tokens of all the model's samples in a row, without their padding."""
    pieces = [feed["input_ids"][feed["attention_mask"] == 1] for feed in _samples(model)]
    return np.concatenate(pieces)


def tokens(model, batch, length):
    """A feed of real text for a model like BERT."""
    ids = np.resize(_text(model), (batch, length))
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


@functools.cache
def _empty_cache(model):
    return {name: value for name, value in sample(model).items() if name.startswith(CACHE_PREFIX)}


def _continuation(model, start, stop):
    return {
        "input_ids": _text(model)[None, start:stop],
        "attention_mask": np.ones((1, stop), np.int64),
        "position_ids": np.arange(start, stop)[None],
    }


def prompt(model):
    return _continuation(model, 0, PROMPT) | _empty_cache(model)


@dataclass(frozen=True)
class Case:
    model: str  # Its name in `onnx_models`.
    make_feed: Callable = sample  # From the model's name to a feed.
    decodes: bool = False

    def path(self):
        """Of the fp32 model."""
        return onnx_models.folder(self.model) / "model.onnx"

    def feed(self):
        return self.make_feed(self.model)

    def next_feed(self, outputs):
        """A decoder's next token, with the cache that its last run gave.

        The token comes from a fixed text and not from the logits, so that all runtimes read the
        same tokens and their results can be compared.
        """
        _, *cache = outputs
        seen = cache[0].shape[2]
        past = dict(zip(_empty_cache(self.model), cache, strict=True))
        return _continuation(self.model, seen, seen + 1) | past


def _encoder(model, batch, length):
    return Case(model, functools.partial(tokens, batch=batch, length=length))


CASES = {
    "unet": Case("unet"),
    "ocr-detector": Case("ocr-detector"),
    "ocr-recogniser": Case("ocr-recogniser"),
    "ocr-classifier": Case("ocr-classifier"),
    "mobilenet-v2": Case("mobilenet-v2"),
    "yolo-640": Case("yolo-640"),
    "resnet50": Case("resnet50"),
    "silero-vad": Case("silero-vad"),
    "piper": Case("piper"),
    "smollm2-decoder": Case("smollm2-decoder", prompt, decodes=True),
    "magika": Case("magika"),
    "minilm": _encoder("minilm", 6, 13),
    "minilm-fused": _encoder("minilm-fused", 6, 13),
    "bert-8x128": _encoder("bert", 8, 128),
    "bert-1x128": _encoder("bert", 1, 128),
    "whisper-encoder": Case("whisper-encoder"),
    "wav2vec2": Case("wav2vec2"),
}
