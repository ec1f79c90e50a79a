"""RapidOCR's three models, on a photographed page and on rendered text."""

from pathlib import Path

import matplotlib
import numpy as np
import skimage
from PIL import Image, ImageDraw, ImageFont

from benchmarks.convert.onnx_inputs import FEW_SAMPLES, PHOTOGRAPHS, sentences
from benchmarks.convert.onnx_packages import unpacked

FONTS = ["DejaVuSans.ttf", "DejaVuSerif.ttf", "STIXGeneral.ttf"]
PAGE_LINES = [(2, 9, 296, 37), (2, 46, 180, 66)]
OTHER_PAGE_LINES = [(190, 64, 380, 86), (2, 82, 180, 102)]


def _model(name):
    package = unpacked("rapidocr-onnxruntime", "1.4.4") / "rapidocr_onnxruntime"
    return package / "models" / f"ch_{name}_infer.onnx"


def _photograph(name, size, box=None):
    image = Image.open(Path(skimage.data_dir) / name).convert("RGB")
    return image.resize(size, Image.Resampling.BILINEAR, box)


def _rendered(i, size, font_size):
    """Sentences on a faded photograph, as many as fit."""
    photograph = _photograph(PHOTOGRAPHS[i % len(PHOTOGRAPHS)], size)
    image = Image.blend(photograph, Image.new("RGB", size, "white"), 0.75)
    fonts = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    font = ImageFont.truetype(fonts / FONTS[i % len(FONTS)], font_size)
    tops = range(6, image.height - font_size, 2 * font_size)
    for top, sentence in zip(tops, sentences()[i::FEW_SAMPLES], strict=False):
        ImageDraw.Draw(image).text((6, top), sentence, (30, 30, 40), font)
    return image


def _samples(size, page_boxes, font_sizes, first=0):
    """Each half starts with a part of the page."""
    numbers = range(first, first + FEW_SAMPLES)
    images = [_rendered(i, size, font_sizes[i % len(font_sizes)]) for i in numbers]
    images[:: FEW_SAMPLES // 2] = [_photograph("page.png", size, box) for box in page_boxes]
    bgr = [np.float32(image)[..., ::-1] / 127.5 - 1 for image in images]
    return [{"x": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])} for pixels in bgr]


def detector():
    samples = _samples((640, 320), [None, (100, 30, 384, 172)], [16, 20, 24, 28])
    return _model("PP-OCRv4_det"), samples


def recogniser():
    samples = _samples((320, 48), PAGE_LINES, [28, 32])
    samples += _samples((320, 48), OTHER_PAGE_LINES, [28, 32], first=FEW_SAMPLES)
    return _model("PP-OCRv4_rec"), samples


def classifier():
    """It tells whether a line is upside down, as every second one here is."""
    samples = _samples((192, 48), PAGE_LINES, [28, 32])
    for sample in samples[1::2]:
        sample["x"] = np.flip(sample["x"], (2, 3)).copy()
    return _model("ppocr_mobile_v2.0_cls"), samples
