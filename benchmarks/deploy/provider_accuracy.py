"""What bf16 with mezzo's provider does to real models' answers, against fp32 in ONNX Runtime."""

import sys
import warnings

import numpy as np
import onnxruntime
import transformers

import mezzo
from benchmarks.common import cpu
from benchmarks.convert import onnx_models
from benchmarks.convert.onnx_inputs import crops, sentences
from benchmarks.convert.onnx_recipes import MINILM, SST2

SAMPLES = 500
LEAST_COSINE = 0.999
CONFIDENT = 0.6
LEAST_AGREEMENT = 0.99


def both_results(name, feeds):
    """The first output of each feed, which has one sample: in fp32, and in bf16."""
    original = onnx_models.folder(name) / "model.onnx"
    plain = onnxruntime.InferenceSession(original)
    names = [value.name for value in plain.get_inputs()]
    feeds = [{key: feed[key] for key in names} for feed in feeds]
    assert len(feeds) == SAMPLES
    sessions = plain, mezzo.onnx.session(mezzo.onnx.convert(original, "bf16"))
    return [[session.run(None, feed)[0][0] for feed in feeds] for session in sessions]


def tokenized(repository):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    return [tokenizer(sentence, return_tensors="np") for sentence in sentences()[:SAMPLES]]


def embeddings(states):
    means = np.float64([tokens.mean(0) for tokens in states])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def keeps_embeddings(name, feeds):
    expected, actual = map(embeddings, both_results(name, feeds))
    cosines = (expected * actual).sum(1)
    print(f"{name}: cosine {cosines.min():.5f} at worst, {cosines.mean():.5f} on average")
    return cosines.min() >= LEAST_COSINE


def keeps_predictions(name, feeds):
    expected, actual = map(np.float64, both_results(name, feeds))
    probability = 1 / np.exp(expected - expected.max(1, keepdims=True)).sum(1)
    same = expected.argmax(1) == actual.argmax(1)
    confident = same[probability > CONFIDENT]
    print(
        f"{name}: {confident.sum()} of {confident.size} confident predictions agree, "
        f"and {same.sum()} of all {same.size}"
    )
    return confident.mean() >= LEAST_AGREEMENT


def main():
    warnings.filterwarnings("ignore", "the opset is raised")
    print(cpu.name(), "native" if cpu.has_bf16() else "plain", sep=", ")
    images = [{"pixel_values": crop.numpy()} for crop in crops(224, 224, SAMPLES)]
    kept = [
        keeps_embeddings("minilm", tokenized(MINILM)),
        keeps_predictions("sst2", tokenized(SST2)),
        keeps_predictions("resnet50", images),
    ]
    sys.exit(0 if all(kept) else "a model misses its target")


if __name__ == "__main__":
    main()
