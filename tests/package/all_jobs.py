"""Imports the modules that it is given, in that order, and then does each job that they allow.

Usage: python all_jobs.py MODEL.onnx MODULE...
"""

import importlib
import json
import sys
import warnings
from pathlib import Path


def check_conversion(path):
    import numpy as np
    import onnx
    import onnxruntime
    from onnx.reference import ReferenceEvaluator

    import mezzo

    model = onnx.load(path)
    (first,) = model.graph.input
    shape = [dim.dim_value or 4 for dim in first.type.tensor_type.shape.dim]
    feeds = {first.name: np.random.default_rng(0).standard_normal(shape, np.float32)}
    expected = ReferenceEvaluator(model).run(None, feeds)[0]

    converted = mezzo.onnx.convert(model, "bf16")
    onnx.checker.check_model(converted, full_check=True)
    assert mezzo.onnx.verify(model, converted, data=[feeds], tolerance=0.02).passed

    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    session = mezzo.onnx.session(converted, options)
    error = np.linalg.norm(session.run(None, feeds)[0] - expected) / np.linalg.norm(expected)
    assert 1e-5 < error < 0.02, error
    profile = Path(session.end_profiling())
    providers = {event["args"].get("provider", "") for event in json.loads(profile.read_text())}
    profile.unlink()
    assert any("mezzo" in name.lower() for name in providers), providers


def check_training():
    import torch

    import mezzo

    def final_loss(**options):
        torch.manual_seed(0)
        layers = torch.nn.Linear(16, 64), torch.nn.LayerNorm(64), torch.nn.Linear(64, 1)
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(model.parameters())
        if options:
            mezzo.initialize(model, optimizer, **options)
        for batch in torch.randn(20, 256, 16):
            loss = (model(batch) - batch[:, :1].sin()).square().mean()
            if options:
                with mezzo.scale_loss(loss, optimizer) as scaled:
                    scaled.backward()
            else:
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    expected = final_loss()
    for options in ({"dtype": "bf16"}, {"dtype": "fp16", "loss_scale": 1024}):
        assert 0 < abs(final_loss(**options) / expected - 1) < 0.02, options

    # An error of torch's keeps its type on its way through mezzo's kernel.
    try:
        with mezzo.autocast("bf16"):
            torch.ones(2).softmax(5)
    except IndexError:
        return
    raise AssertionError("softmax took a dimension that does not exist")


def check_one_of_each_runtime():
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for library in ("libstdc++.so", "libgcc_s.so"):
        assert len([path for path in mapped if library in path]) == 1, library


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "PyTorch has no fast")
    for name in sys.argv[2:]:
        importlib.import_module(name)
    check_conversion(sys.argv[1])
    if "torch" in sys.modules:
        check_training()
    check_one_of_each_runtime()
