"""Magika, which tells a file's type from its first and last bytes."""

import json
from pathlib import Path

import matplotlib
import numpy as np
import onnx
import skimage

from benchmarks.convert.onnx_packages import unpacked


def _files():
    images, plots = Path(skimage.data_dir), Path(matplotlib.get_data_path())
    return [
        Path(json.__file__),
        images / "page.png",
        images / "README.txt",
        plots / "images" / "home.svg",
        Path(onnx.__file__).with_name("onnx.proto"),
        images / "rocket.jpg",
        plots / "sample_data" / "msft.csv",
        plots / "images" / "home.pdf",
    ]


def _features(content, config):
    """As `Magika._extract_features_from_seekable` makes them."""
    head = content[: config["block_size"]].lstrip()[: config["beg_size"]]
    tail = content[-config["block_size"] :].rstrip()[-config["end_size"] :]
    missing = config["beg_size"] + config["end_size"] - len(head) - len(tail)
    return np.int32([[*head, *[config["padding_token"]] * missing, *tail]])


def magika():
    folder = unpacked("magika", "1.0.3") / "magika" / "models" / "standard_v3_3"
    config = json.loads((folder / "config.min.json").read_text())
    samples = [{"bytes": _features(path.read_bytes(), config)} for path in _files()]
    return folder / "model.onnx", samples
