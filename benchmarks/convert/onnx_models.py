"""Where the real models live. `onnx_export.py` makes each one when it is first asked for."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2] / "build" / "onnx-models"
NAMES = ["minilm", "bert", "resnet50", "detr", "gpt2", "flan-t5", "lstm"]


def folder(name):
    """Holds model.onnx, and data/NN.npz with one sample each."""
    if not (ROOT / name).exists():
        # In a process of its own, so that the caller never holds torch or the weights.
        export = [sys.executable, "-m", f"{__package__}.onnx_export"]
        subprocess.run([*export, name, ROOT / name], stdout=sys.stderr, check=True)
    return ROOT / name


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        print(folder(name))
