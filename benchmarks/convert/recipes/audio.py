"""Speech recognisers, on synthesised speech."""

import transformers as hf

from benchmarks.convert.onnx_recipes import Recipe, fields
from benchmarks.convert.recipes.piper import speech


def _heard(repository):
    extractor = hf.AutoFeatureExtractor.from_pretrained(repository)
    rate = extractor.sampling_rate
    return [dict(extractor(wave, sampling_rate=rate, return_tensors="pt")) for wave in speech(rate)]


def whisper_encoder():
    repository = "openai/whisper-tiny"
    model = hf.WhisperModel.from_pretrained(repository).encoder
    outputs = {"last_hidden_state": {}}
    return Recipe(model, fields(*outputs), _heard(repository), {"input_features": {}}, outputs)


def wav2vec2():
    repository = "facebook/wav2vec2-base-960h"
    model = hf.Wav2Vec2ForCTC.from_pretrained(repository)
    axes, outputs = {"input_values": {1: "time"}}, {"logits": {1: "frames"}}
    return Recipe(model, fields(*outputs), _heard(repository), axes, outputs)
