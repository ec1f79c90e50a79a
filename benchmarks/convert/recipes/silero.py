"""Silero's voice activity detector, which reads a frame at a time and carries a state."""

import numpy as np
import onnxruntime

from benchmarks.convert.onnx_packages import unpacked
from benchmarks.convert.recipes.piper import speech

RATE = 16_000
FRAME = 512
CONTEXT = 64  # Each frame comes with the end of the one before it.
FRAMES_HEARD = 20


def _last_feed(session, waveform):
    """A frame from the middle of a sentence, with the state that the earlier ones left."""
    padded = np.pad(waveform, (CONTEXT, 0))
    state = np.zeros((2, 1, 128), np.float32)
    for start in range(0, FRAMES_HEARD * FRAME, FRAME):
        frame = padded[None, start : start + CONTEXT + FRAME]
        feed = {"input": frame, "state": state, "sr": np.array(RATE, np.int64)}
        _, state = session.run(None, feed)
    return feed


def vad():
    path = unpacked("silero-vad", "6.3") / "silero_vad" / "data" / "silero_vad.onnx"
    session = onnxruntime.InferenceSession(path)
    return path, [_last_feed(session, waveform) for waveform in speech(RATE)]
