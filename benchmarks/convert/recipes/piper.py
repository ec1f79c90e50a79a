"""A piper voice. It is a model of its own, and it speaks for the models that listen."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

from benchmarks.convert.onnx_inputs import SHORT_SENTENCES
from benchmarks.convert.onnx_packages import unpacked

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# The scales of noise, of length and of noise in the durations. With no noise, runs can be compared.
SCALES = np.float32([0, 1, 0])


def _download(name):
    return Path(hf_hub_download("rhasspy/piper-voices", name))


def _config():
    return json.loads(_download(f"{VOICE}.json").read_text())


def piper():
    sys.path.append(str(unpacked("piper-tts", "1.8.0")))
    from piper.phoneme_ids import phonemes_to_ids
    from piper.phonemize_espeak import EspeakPhonemizer

    config, phonemizer = _config(), EspeakPhonemizer()
    samples = []
    for sentence in SHORT_SENTENCES:
        (phonemes,) = phonemizer.phonemize(config["espeak"]["voice"], sentence)
        ids = phonemes_to_ids(phonemes, config["phoneme_id_map"])
        lengths = np.int64([len(ids)])
        samples.append({"input": np.int64([ids]), "input_lengths": lengths, "scales": SCALES})
    return _download(VOICE), samples


def speech(rate):
    """A waveform for each of the short sentences, with `rate` values a second."""
    path, samples = piper()
    session = onnxruntime.InferenceSession(path)
    waveforms = [session.run(None, sample)[0].ravel() for sample in samples]
    voice_rate = _config()["audio"]["sample_rate"]
    return [np.float32(resample_poly(waveform, rate, voice_rate)) for waveform in waveforms]
