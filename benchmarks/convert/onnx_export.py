"""Writes one model and its samples into a new folder, once ONNX Runtime agrees with torch."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from benchmarks.convert.onnx_recipes import RECIPES

TOLERANCE = 1e-3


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
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        folder = Path(scratch) / name
        (folder / "data").mkdir(parents=True)
        path = folder / "model.onnx"
        if recipe.published:
            shutil.copyfile(recipe.published, path)
        else:
            export(recipe, path)
        onnx.checker.check_model(path, full_check=True)
        error = distance_from_torch(recipe, path)
        print(f"{name}: {error:.1e} from torch")
        if not error < TOLERANCE:
            sys.exit(f"the export of {name} is wrong")
        for i, sample in enumerate(recipe.samples):
            np.savez(folder / "data" / f"{i:02}.npz", **sample)
        folder.rename(destination)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
