"""Copies a model that its makers publish as ONNX into a new folder, with samples."""

import shutil
import sys
from pathlib import Path

from benchmarks.convert.onnx_models import new_folder
from benchmarks.convert.recipes import magika, ocr, piper, silero

# Each returns the file and its samples, and needs no torch.
RECIPES = {
    "ocr-detector": ocr.detector,
    "ocr-recogniser": ocr.recogniser,
    "ocr-classifier": ocr.classifier,
    "magika": magika.magika,
    "piper": piper.piper,
    "silero-vad": silero.vad,
}


def main(name, destination):
    published, samples = RECIPES[name]()
    with new_folder(destination, samples) as path:
        shutil.copyfile(published, path)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
