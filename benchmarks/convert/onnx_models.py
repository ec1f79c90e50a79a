"""Where the real models live. Each is made when it is first asked for."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2] / "build" / "onnx-models"
# The models of the conversion benchmarks. The provider's are in `deploy/provider_cases.py`.
NAMES = [
    *["minilm", "bert", "gpt2", "smollm2", "flan-t5", "lstm"],
    *["resnet50", "detr", "yolo", "unet"],
    *["whisper-encoder", "wav2vec2"],
    *["ocr-detector", "ocr-recogniser", "magika", "piper"],
]
# The module that makes each model. `onnx_export` makes all the others.
MAKERS = {
    **dict.fromkeys(["ocr-detector", "ocr-recogniser", "ocr-classifier"], "onnx_published"),
    **dict.fromkeys(["magika", "piper", "silero-vad"], "onnx_published"),
    **dict.fromkeys(["minilm-fused", "smollm2-decoder"], "onnx_tools"),
}


def folder(name):
    """Holds model.onnx, and data/NN.npz with one sample each."""
    if not (ROOT / name).exists():
        # In a process of its own, so that the caller never holds torch or the weights.
        maker = MAKERS.get(name, "onnx_export")
        command = [sys.executable, "-m", f"{__package__}.{maker}", name, ROOT / name]
        subprocess.run(command, stdout=sys.stderr, check=True)
    return ROOT / name


@contextmanager
def new_folder(destination, samples):
    """Yields the path to write the model to. The folder appears only if that succeeds."""
    import numpy as np  # Here, so that callers of `folder` stay small.

    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        draft = Path(scratch) / destination.name
        (draft / "data").mkdir(parents=True)
        yield draft / "model.onnx"
        for i, sample in enumerate(samples):
            np.savez(draft / "data" / f"{i:02}.npz", **sample)
        draft.rename(destination)


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        print(folder(name))
