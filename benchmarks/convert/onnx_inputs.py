"""Real inputs that need no download: Python's documentation and scikit-image's photographs."""

import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import skimage
from PIL import Image

SAMPLES = 32
FEW_SAMPLES = 8  # For the models that are mainly run on a GPU that is emulated, and so is slow.
SHORT_SENTENCES = [  # From the Harvard sentences. Each takes two or three seconds to say.
    "The birch canoe slid on the smooth planks.",
    "Glue the sheet to the dark blue background.",
    "It's easy to tell the depth of a well.",
    "These days a chicken leg is a rare dish.",
    "Rice is often served in round bowls.",
    "The juice of lemons makes fine punch.",
    "The box was thrown beside the parked truck.",
    "Four hours of steady work faced us.",
]
PHOTOGRAPHS = [
    "astronaut.png",
    "camera.png",
    "chelsea.png",
    "coffee.png",
    "coins.png",
    "hubble_deep_field.jpg",
    "motorcycle_left.png",
    "rocket.jpg",
]
IMAGENET_MEAN = np.float32([0.485, 0.456, 0.406])
IMAGENET_DEVIATION = np.float32([0.229, 0.224, 0.225])


def documentation():
    return " ".join(" ".join(dict.fromkeys(topics.values())).split())


def sentences():
    pieces = dict.fromkeys(re.split(r"(?<=\.) ", documentation()))
    prose = [piece for piece in pieces if re.fullmatch(r"[A-Z][\w ,;'\"()-]{60,240}\.", piece)]
    random.Random(0).shuffle(prose)
    return prose


def sentence_batches():
    """Lists of sentences. The first and every fourth have three, so that masks matter."""
    prose = sentences()
    return [[prose.pop() for _ in range(1 if i % 4 else 3)] for i in range(SAMPLES)]


def crops(height, width, count=SAMPLES):
    """Normalised batches of one image, each from 60% to all of what fits in its photograph."""
    import torch  # Here, so that published models need none.

    uniform = random.Random(0).uniform
    for i in range(count):
        path = Path(skimage.data_dir) / PHOTOGRAPHS[i % len(PHOTOGRAPHS)]
        image = Image.open(path).convert("RGB")
        scale = uniform(0.6, 1) * min(image.height / height, image.width / width)
        left = uniform(0, image.width - scale * width)
        top = uniform(0, image.height - scale * height)
        box = (left, top, left + scale * width, top + scale * height)
        pixels = np.float32(image.resize((width, height), box=box)) / 255
        pixels = (pixels - IMAGENET_MEAN) / IMAGENET_DEVIATION
        yield torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous()
