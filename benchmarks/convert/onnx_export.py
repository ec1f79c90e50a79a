"""Writes one model and its samples into a new folder, once ONNX Runtime agrees with torch."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from benchmarks.convert.onnx_models import new_folder
from benchmarks.convert.recipes import audio, text, unet, vision, yolo

TOLERANCE = 1e-3
RECIPES = {
    "minilm": text.minilm,
    "bert": text.bert,
    "sst2": text.sst2,
    "gpt2": text.gpt2,
    "smollm2": text.smollm2,
    "flan-t5": text.flan_t5,
    "lstm": text.lstm,
    "resnet50": vision.resnet50,
    "mobilenet-v2": vision.mobilenet_v2,
    "detr": vision.detr,
    "yolo": yolo.yolo,
    "yolo-640": lambda: yolo.yolo(640),
    "unet": unet.unet,
    "whisper-encoder": audio.whisper_encoder,
    "wav2vec2": audio.wav2vec2,
}


class Positional(torch.nn.Module):
    """The exporters pass tensors by position, and recipes take them by name."""

    def __init__(self, recipe):
        super().__init__()
        self.model = recipe.model
        self.recipe = recipe

    def forward(self, *inputs):
        return self.recipe.run(self.model, dict(zip(self.recipe.axes, inputs, strict=True)))


def export(recipe, path):
    if recipe.exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": (tuple(recipe.axes.values()),)}
    else:
        axes = recipe.axes | recipe.outputs
        options = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(
        Positional(recipe).eval(),
        tuple(recipe.samples[0][name] for name in recipe.axes),
        path,
        input_names=list(recipe.axes),
        output_names=list(recipe.outputs),
        external_data=False,
        verbose=False,
        **options,
    )


def distance_from_torch(recipe, path):
    session = onnxruntime.InferenceSession(path)
    errors = []
    for sample in recipe.samples:
        results = session.run(None, {name: value.numpy() for name, value in sample.items()})
        for result, expected in zip(results, recipe.run(recipe.model, sample), strict=True):
            errors.append(np.linalg.norm(result - expected.numpy()) / expected.norm().item())
    return np.max(errors)


@torch.no_grad()
def main(name, destination):
    recipe = RECIPES[name]()
    recipe.model.eval()
    with new_folder(destination, recipe.samples) as path:
        if recipe.published:
            shutil.copyfile(recipe.published, path)
        else:
            export(recipe, path)
        onnx.checker.check_model(path, full_check=True)
        error = distance_from_torch(recipe, path)
        print(f"{name}: {error:.1e} from torch")
        if not error < TOLERANCE:
            sys.exit(f"the export of {name} is wrong")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
