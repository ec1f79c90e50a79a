"""Pretrained models of images."""

import re

import timm
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from benchmarks.convert.onnx_inputs import crops
from benchmarks.convert.onnx_recipes import BATCH, Recipe, fields


def _classifier(model, run):
    samples = [{"pixel_values": crop} for crop in crops(224, 224)]
    samples[0] = {"pixel_values": _with_mirror_image(samples[0]["pixel_values"])}
    return Recipe(model, run, samples, {"pixel_values": BATCH}, {"logits": BATCH})


def resnet50():
    model = hf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return _classifier(model, fields("logits"))


def mobilenet_v2():
    model = timm.create_model("mobilenetv2_100.ra_in1k", pretrained=True)
    return _classifier(model, lambda model, sample: (model(sample["pixel_values"]),))


def _with_mirror_image(pixels):
    return torch.cat([pixels, pixels.flip(-1)])


def _without_timm(key):
    """The name that a weight of timm's ResNet has in transformers' own."""
    prefix, backbone, key = key.rpartition("backbone.conv_encoder.model.")
    if not backbone:
        return key
    for pattern, replacement in [
        (r"^conv1", "embedder.embedder.convolution"),
        (r"^bn1", "embedder.embedder.normalization"),
        (r"^layer(\d)", lambda found: f"encoder.stages.{int(found[1]) - 1}.layers"),
        (r"conv(\d)", lambda found: f"layer.{int(found[1]) - 1}.convolution"),
        (r"bn(\d)", lambda found: f"layer.{int(found[1]) - 1}.normalization"),
        (r"downsample\.0", "shortcut.convolution"),
        (r"downsample\.1", "shortcut.normalization"),
    ]:
        key = re.sub(pattern, replacement, key)
    return f"{prefix}backbone.model.{key}"


def detr():
    # The checkpoint asks for timm, whose torchvision would replace the installed torch.
    repository = "facebook/detr-resnet-50"
    settings, _ = hf.DetrConfig.get_config_dict(repository)
    settings["backbone_config"] = hf.ResNetConfig(out_features=["stage4"])
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    model, loading = hf.DetrForObjectDetection.from_pretrained(
        None,
        config=hf.DetrConfig(**settings),
        state_dict={_without_timm(key): value for key, value in weights.items()},
        output_loading_info=True,
    )
    assert not loading["missing_keys"], loading
    samples = []
    for i, pixels in enumerate(crops(320, 384)):
        pixels = pixels if i else _with_mirror_image(pixels)
        mask = torch.ones_like(pixels[:, 0], dtype=torch.int64)
        if i % 4 == 0:  # Padding, as for a narrower image in a batch.
            pixels[-1, ..., 320:] = mask[-1, ..., 320:] = 0
        samples.append({"pixel_values": pixels, "pixel_mask": mask})
    axes = {"pixel_values": BATCH, "pixel_mask": BATCH}
    outputs = {"logits": BATCH, "pred_boxes": BATCH}
    return Recipe(model, fields(*outputs), samples, axes, outputs, "dynamo")
